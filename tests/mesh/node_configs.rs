//! Runs the example meshes in `node-configs`, with only their ports changed.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::harness::{Mesh, Site, wait_until};

/// Starts every site of an example. Sites whose names start with `branch` are invited as leaves.
fn start(example: &str, founder: &str) -> BTreeMap<String, Site> {
    let mut mesh = Mesh::new();
    let mut sites = BTreeMap::from([(founder.to_owned(), mesh.found(founder))]);
    let (mut texts, mut addresses) = (Vec::new(), Vec::new());
    for file in
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("node-configs").join(example)).unwrap()
    {
        let path = file.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if name != founder {
            let site = mesh.blank(&name);
            let leaf = if name.starts_with("branch") { "--leaf" } else { "" };
            sites[founder].command(&format!("invite {name} {leaf} --out")).arg(site.invitation()).ok();
            site.join();
            sites.insert(name.clone(), site);
        }
        if let Some(listen) = waypost_site::load_config(&path).unwrap().listen.map(|all| all[0].clone()) {
            addresses.push((format!("\"{listen}\""), format!("\"{}\"", sites[&name].address())));
        }
        texts.push((name, fs::read_to_string(path).unwrap()));
    }
    for (name, text) in texts {
        let site = sites.get_mut(&name).unwrap();
        let text = addresses.iter().fold(text, |text, (written, free)| text.replace(written, free));
        fs::write(site.dir.join("waypost.toml"), text).unwrap();
        site.start();
    }
    sites
}

/// Waits until the site `from` has the live path `path`, and then sends a message in each direction.
#[track_caller]
fn cross(sites: &BTreeMap<String, Site>, from: &str, path: &[&str]) {
    let (from, to) = (&sites[from], &sites[*path.last().unwrap()]);
    from.wait_for_path(path);
    for (from, to) in [(from, to), (to, from)] {
        from.ok(&format!("send orders@{} from-{}", to.name, from.name));
        assert_eq!(to.ok("recv orders"), format!("from-{}", from.name));
    }
}

#[test]
fn line_example_delivers() {
    cross(&start("line", "hq"), "shop", &["relay", "hq"]);
}

#[test]
fn diamond_example_fails_over_to_its_spare_path() {
    let mut sites = start("diamond", "hq");
    cross(&sites, "shop", &["east", "hq"]);
    sites.get_mut("east").unwrap().stop();
    cross(&sites, "shop", &["west", "hq"]);
}

#[test]
fn bank_example_publishes_rates_and_offers_a_service() {
    let sites = start("bank", "head-office");
    let (office, branch) = (&sites["head-office"], &sites["branch-2"]);
    office.ok("publish rates.eur 11.74 --retain --supersede");
    assert_eq!(["branch-1", "branch-2"].map(|name| sites[name].ok("recv rates")), ["11.74"; 2]);

    branch.wait_for_advertised(3, "subscriptions");
    branch.ok(r#"publish withdrawals.cash {"amount":200}"#);
    branch.ok(r#"publish withdrawals.cash {"amount":20000}"#);
    assert_eq!(office.ok("recv audit"), r#"{"amount":20000}"#);

    branch.wait_for_advertised(2, "services");
    branch.wait_for_path(&["south"]);
    branch.ok("send credit-check@any 17");
    assert_eq!(sites["south"].ok("recv credit-check"), "17");
}

#[test]
fn bank_example_delivers_and_no_branch_relays() {
    let mut sites = start("bank", "head-office");
    cross(&sites, "branch-1", &["north", "head-office"]);
    cross(&sites, "branch-2", &["south", "head-office"]);
    cross(&sites, "north", &["head-office", "south"]);

    sites.get_mut("head-office").unwrap().stop();
    sites["north"].wait_for_path(&["branch-2"]);
    wait_until("north has no path to south", || sites["north"].live_path("south").is_none());
}
