//! `ior`: the reference by which a CORBA client reaches its server through a door.

use std::io::{Read, Write, stdin, stdout};
use std::path::Path;

use anyhow::Context;
use waypost_config::GiopConfig;
use waypost_config::text;
use waypost_doors::giop::Reference;
use waypost_site::{HostPort, PeerAddress, Site};

use crate::exit::Exit;

/// The longest reference on stdin, in bytes.
const LONGEST: u64 = 1 << 20;

/// Make the reference by which a CORBA client calls a server through the mesh
///
/// It is the server's own, with the address of a [[giop]] door of this site. It needs no agent.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost ior - < server.ior > proxy.ior
  waypost ior NameService --ticket       a client that exits collects its reply with the same reference
  waypost ior corbaloc::1.1@hq:2809/Bank --door 127.0.0.1:2809")]
pub(crate) struct Ior {
    /// The server's IOR, a corbaloc URL or an object key; - reads it from stdin
    object: String,
    /// The address at which the client reaches the door [default: the listen of this site's door for that type]
    #[arg(long, value_name = "ADDR")]
    door: Option<PeerAddress>,
    /// For a week each operation is then carried out once, and calling it again gets the first call's reply
    #[arg(long)]
    ticket: bool,
}

impl Ior {
    pub(crate) fn run(self, dir: &Path) -> anyhow::Result<()> {
        let mut object = self.object;
        if object == "-" {
            let mut bytes = Vec::new();
            stdin().take(LONGEST).read_to_end(&mut bytes).context("cannot read a reference from stdin")?;
            object = text::decode(&bytes);
        }
        let mut reference: Reference = object.parse().map_err(|error| Exit::Usage.because(error))?;
        let address = match self.door {
            Some(address) => address.to_string(),
            None => {
                let site = Site::open(dir)?;
                let (listen, door) = choose(&site.config().giop, &reference.type_id)?;
                if reference.type_id.is_empty() {
                    reference.type_id = door.type_ids.first().cloned().unwrap_or_default();
                }
                let address = PeerAddress::try_from(listen.clone()).map_err(|_| {
                    Exit::Usage.because(format!(
                        "no client can dial {listen}; say with --door how it reaches the door"
                    ))
                });
                address?.to_string()
            }
        };
        let (host, port) = address.rsplit_once(':').expect("an address has a port");
        let ior = reference.ior(host.trim_matches(['[', ']']), port.parse()?, self.ticket);
        Ok(writeln!(stdout(), "{ior}")?)
    }
}

/// The only door, or else the only one for this type.
fn choose<'a>(tables: &'a [GiopConfig], type_id: &str) -> anyhow::Result<(&'a HostPort, &'a GiopConfig)> {
    let doors: Vec<_> = tables.iter().filter_map(|table| Some((table.listen.as_ref()?, table))).collect();
    let fitting: Vec<_> =
        doors.iter().filter(|(_, door)| door.type_ids.iter().any(|id| id == type_id)).collect();
    match (&doors[..], &fitting[..]) {
        ([door], _) | (_, &[door]) => Ok(*door),
        ([], _) => anyhow::bail!("this site has no [[giop]] table with a listen; add one, or give --door"),
        _ => {
            let addresses: Vec<_> = doors.iter().map(|(listen, _)| listen.to_string()).collect();
            Err(Exit::Usage
                .because(format!("this site has doors at {}; choose with --door", addresses.join(", "))))
        }
    }
}
