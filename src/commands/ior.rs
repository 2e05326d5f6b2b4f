//! `waypost ior`: rewrites a CORBA object reference so that it points at a door of this site.

use std::io::{Read, Write, stdin, stdout};
use std::path::Path;

use anyhow::Context;
use waypost_config::GiopConfig;
use waypost_config::text;
use waypost_doors::giop::Reference;
use waypost_site::{HostPort, PeerAddress, Site};

use crate::exit::Exit;

/// The most bytes of a reference that are read from stdin.
const MAX_REFERENCE: u64 = 1 << 20;

/// Make the object reference with which a CORBA client calls a server through the mesh
///
/// The result is the server's reference, with its address replaced by that of a `[[giop]]` door at this site. The agent
/// need not be running.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost ior - < server.ior > proxy.ior
  waypost ior NameService --ticket       a client that exits collects its reply with the same reference
  waypost ior corbaloc::1.1@hq:2809/Bank --door 127.0.0.1:2809")]
pub(crate) struct Ior {
    /// The server's IOR, a corbaloc URL or an object key; - reads it from stdin
    object: String,
    /// The address at which the client reaches the door [default: the listen address of this site's door for the
    /// object's type]
    #[arg(long, value_name = "ADDR")]
    door: Option<PeerAddress>,
    /// Add a ticket: for a week, each operation runs only once, and repeating a call returns the first call's reply
    #[arg(long)]
    ticket: bool,
}

impl Ior {
    pub(crate) fn run(self, dir: &Path) -> anyhow::Result<()> {
        let mut object = self.object;
        if object == "-" {
            let mut bytes = Vec::new();
            stdin()
                .take(MAX_REFERENCE)
                .read_to_end(&mut bytes)
                .context("cannot read a reference from stdin")?;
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
                        "clients cannot connect to {listen}; say with --door at which address they reach the door"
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

/// Chooses the site's only listening door, or else the only one that lists `type_id`.
fn choose<'a>(tables: &'a [GiopConfig], type_id: &str) -> anyhow::Result<(&'a HostPort, &'a GiopConfig)> {
    let doors: Vec<_> = tables.iter().filter_map(|table| Some((table.listen.as_ref()?, table))).collect();
    let fitting: Vec<_> =
        doors.iter().filter(|(_, door)| door.type_ids.iter().any(|id| id == type_id)).collect();
    match (&doors[..], &fitting[..]) {
        ([door], _) | (_, &[door]) => Ok(*door),
        ([], _) => {
            anyhow::bail!("this site has no [[giop]] table with a `listen` key; add one, or give --door")
        }
        _ => {
            let addresses: Vec<_> = doors.iter().map(|(listen, _)| listen.to_string()).collect();
            Err(Exit::Usage
                .because(format!("this site has doors at {}; choose with --door", addresses.join(", "))))
        }
    }
}
