//! Follows the manual of release 0.1.0 at an agent of this release.

use crate::harness::{Invocation, Mesh, Site, blocks, follow};
use crate::{downgrade, install};

/// The commit of release 0.1.0.
const RELEASE: &str = "5102110";

/// The pages whose examples only talk to a running agent.
const CLIENT_PAGES: [&str; 6] = ["commands", "streams", "files", "events", "monitoring", "topics"];

fn old_page(path: &str) -> String {
    let git = Invocation::of("git").current_dir(env!("CARGO_MANIFEST_DIR"));
    git.args(["show", &format!("{RELEASE}:{path}")]).ok()
}

/// Starts an agent of this release for a page, and runs the page's examples with the commands that `choose` sets.
fn follow_page(name: &str, choose: fn(&mut Site)) {
    // The changelog says that sentences are reworded, and that programs should match on the kind of a finding.
    let page =
        old_page(&format!("docs/{name}.md")).replace("]: 1 dead letter", "]: the site has 1 dead letter");
    let mut site = Mesh::new().found(if ["recovery", "events"].contains(&name) { "solo" } else { "hq" });
    if ["streams", "topics", "members"].contains(&name) {
        site.configure(blocks(&page, "toml")[0]);
    }
    site.start();
    choose(&mut site);
    follow(&blocks(&page, "sh").concat(), &site);
}

#[test]
fn documented_commands_still_work() {
    CLIENT_PAGES.into_iter().chain(["recovery", "members"]).for_each(|page| follow_page(page, install));
}

#[test]
fn old_commands_work_with_the_new_agent() {
    CLIENT_PAGES.into_iter().for_each(|page| follow_page(page, downgrade));
}

#[test]
fn old_readme_still_sets_up_two_sites() {
    let spare = Mesh::new().blank("spare");
    let script = blocks(&old_page("README.md"), "sh").concat();
    follow(&script.replace("127.0.0.1:7400", &spare.address().to_string()), &spare);
}

#[test]
fn programs_built_with_the_old_rust_client_work() {
    let [mut site] = Mesh::line(["hq"]);
    downgrade(&mut site);
    let server = Invocation::of(site.program.with_file_name("examples").join("serve"));
    let _server = server.arg("shout").env("WAYPOST_DIR", &site.dir).spawn();
    follow(&blocks(&old_page("docs/rust-client.md"), "sh").concat(), &site);
}

#[test]
fn old_remote_client_works_with_its_old_credentials() {
    let [mut hq, ..] = crate::old_chain();
    let (credentials, old_program) = (hq.scratch("client"), hq.program.clone());
    hq.command("invite till --client --out").arg(&credentials).ok();
    install(&mut hq);
    hq.start();
    for program in [&old_program, &hq.program] {
        let till = |arguments: &str| {
            Invocation::of(program).arg("--agent").arg(&credentials).args(arguments.split(' ')).ok()
        };
        till("send sales tea");
        assert_eq!(till("recv sales"), "tea");
    }
}
