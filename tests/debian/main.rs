//! Tests of the Debian package and its service, on throwaway copies of this system that each run their own systemd.
//!
//! Run them with `cargo test --test debian`, as root or with sudo available. They need Debian, with systemd, dpkg-dev,
//! iproute2, man-db and strace. Nothing is installed on the host.

#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
#[path = "../mesh/harness/mod.rs"]
mod harness;
mod machine;

use std::fs;
use std::path::Path;

use harness::wait_until;
use machine::{Machine, REPOSITORY, package};

const INIT_AND_START: &str = "waypost init --site hq; systemctl start waypost";

fn main_pid(machine: &Machine) -> String {
    machine.sh("systemctl show --value --property MainPID waypost").trim().to_owned()
}

#[test]
fn install_guide_runs_on_three_machines() {
    let (names, package) = (["hq", "shop", "depot"], package(1));
    let machines = names.map(|_| Machine::boot());
    for (machine, network) in machines.iter().zip(0..) {
        machine.upload(&package);
        if network > 0 {
            machines[0].wire(machine, network);
            machine.sh(&format!("echo 10.0.{network}.1 hq.example.com >>/etc/hosts"));
        }
    }

    let page = fs::read_to_string(Path::new(REPOSITORY).join("docs/reference/install.md")).unwrap();
    let mut checked_outputs = 0;
    for block in page.split("```sh\n# On ").skip(1).map(|rest| rest.split("```").next().unwrap()) {
        let (place, script) = block.split_once('\n').unwrap();
        for (machine, _) in
            machines.iter().zip(names).filter(|(_, name)| [name, "each machine"].contains(&place))
        {
            let output = machine.sh(&format!("sudo() {{ \"$@\"; }}; scp() {{ test -f \"$1\"; }}\n{script}"));
            for words in script.lines().filter_map(|line| line.strip_prefix("scp ")) {
                let (file, to) = words.trim_end_matches(':').split_once(' ').unwrap();
                let to = &machines[names.iter().position(|name| *name == to).unwrap()];
                to.shell(&format!("cat >{file}")).stdin(machine.sh(&format!("cat {file}"))).ok();
            }
            for (_, text) in script.lines().filter_map(|line| line.split_once("# prints ")) {
                assert!(output.lines().any(|line| line == text), "{text:?} is not in:\n{output}");
                checked_outputs += 1;
            }
        }
    }
    assert_eq!(checked_outputs, 2);
    for machine in &machines {
        assert_eq!(machine.sh("find /var/lib/waypost ! -user waypost"), "");
    }
}

#[test]
fn messages_survive_upgrade_crash_removal_and_purge() {
    let machine = Machine::boot();
    let [old, new] = [1, 2].map(|revision| machine.upload(&package(revision)));
    // A package that was never used leaves no folder.
    machine.sh(&format!("dpkg -i {old}; dpkg --purge waypost; test ! -e /var/lib/waypost"));
    machine.sh(&format!(
        "dpkg -i {old}; systemctl is-enabled waypost; {INIT_AND_START}; waypost send orders kept"
    ));

    let before = main_pid(&machine);
    machine.sh(&format!("dpkg -i {new}; systemctl is-active waypost; dpkg --verify waypost"));
    let upgraded = main_pid(&machine);
    assert_ne!(upgraded, before);
    machine.sh("systemctl kill --signal KILL waypost");
    wait_until("systemd has restarted the agent", || ![&*upgraded, "0"].contains(&&*main_pid(&machine)));

    machine.sh(&format!("systemctl disable --now waypost; dpkg -i {new}"));
    assert_eq!(
        machine.sh("systemctl is-enabled waypost || systemctl is-active waypost || :"),
        "disabled\ninactive\n"
    );
    machine.sh("systemctl enable --now waypost; dpkg --remove waypost; test ! -e /usr/bin/waypost");
    assert_eq!(main_pid(&machine), "0");
    assert!(machine.sh("dpkg --purge waypost 2>&1").contains("the site in /var/lib/waypost is kept"));
    assert_eq!(machine.sh("find /etc/systemd /lib/systemd /usr/share/man -name 'waypost*'"), "");

    machine.sh(&format!("dpkg -i {new}"));
    assert_eq!(machine.sh("waypost recv orders"), "kept");
}

#[test]
fn service_is_sandboxed_and_triggers_still_work() {
    let machine = Machine::boot();
    machine.sh(&format!("dpkg -i {}; {INIT_AND_START}", machine.upload(&package(1))));
    assert_eq!(machine.sh("systemd-analyze verify waypost.service 2>&1"), "");
    machine.sh("systemd-analyze security --threshold 20 waypost.service");

    // The sandbox lets the agent ask the kernel whether the clock is synchronised.
    let asked = machine.sh(&format!(
        "timeout 3 strace --trace=clock_adjtime,adjtimex --attach={} 2>&1 || :",
        main_pid(&machine)
    ));
    assert!(asked.contains("maxerror=") && !asked.contains("EPERM"), "{asked}");

    let configure = |toml: &str| {
        machine.shell("cat >>/var/lib/waypost/waypost.toml; systemctl reload waypost").stdin(toml)
    };
    configure("[[trigger]]\nqueue = 'shell'\ncommand = ['sh']\n").ok();
    let tries = "for it in . /tmp /srv/orders /home; do touch $it/new 2>/dev/null && echo $it; done; id -un
        waypost send orders 'from a trigger' >/dev/null";
    let trigger = || machine.shell("waypost call shell").stdin(tries).ok();
    machine.sh("install -d -o waypost /srv/orders /home");
    let boot_id = "cat /proc/sys/kernel/random/boot_id";
    assert_eq!(machine.shell("waypost call shell").stdin(boot_id).ok(), machine.sh(boot_id));
    assert_eq!((&*trigger(), &*machine.sh("waypost recv orders")), (".\n/tmp\nwaypost\n", "from a trigger"));

    let thefts =
        "cat mesh.key; ln mesh.key linked; cat linked; chmod 600 mesh.key; cat mesh.key; mv mesh.key moved
        cat moved; cat /proc/1/root/var/lib/waypost/mesh.key; grep -c BEGIN site.key";
    assert_eq!(machine.shell("waypost call shell").stdin(thefts).ok(), "1\n");
    machine.sh("waypost invite shop --out /root/shop.invite; waypost doctor");

    let page = fs::read_to_string(Path::new(REPOSITORY).join("docs/reference/install.md")).unwrap();
    let wider = page.split("```ini\n").nth(1).unwrap().split("```").next().unwrap();
    let edit = "cd /etc/systemd/system; mkdir waypost.service.d; cat >waypost.service.d/override.conf";
    machine.shell(edit).stdin(wider).ok();
    machine.sh("systemctl daemon-reload; systemctl restart waypost");
    assert_eq!(trigger(), ".\n/tmp\n/srv/orders\nwaypost\n");
    configure("[http]\nlisten = '127.0.0.1:80'\n").ok();

    let before = main_pid(&machine);
    configure("nonsense").fails(1, "waypost.service");
    assert_eq!((main_pid(&machine), trigger().lines().count()), (before, 4));
    assert_eq!(
        machine.sh("systemctl stop waypost; systemctl show --value --property Result waypost"),
        "success\n"
    );
}

#[test]
fn service_takes_its_key_as_a_credential() {
    let machine = Machine::boot();
    machine.sh(&format!("dpkg -i {}; {INIT_AND_START}", machine.upload(&package(1))));
    machine.sh("waypost send orders crates; systemctl stop waypost; cd /var/lib/waypost
        install -d -m 700 /mnt/keys; mv site.key mesh.key /mnt/keys
        sed -i '1i key_file = \"/mnt/keys/site.key\"' waypost.toml");

    let page = fs::read_to_string(Path::new(REPOSITORY).join("docs/reference/install.md")).unwrap();
    let credential = page.split("```ini\n").nth(2).unwrap().split("```").next().unwrap();
    let edit = "cd /etc/systemd/system; mkdir waypost.service.d; cat >waypost.service.d/override.conf";
    machine.shell(edit).stdin(credential).ok();
    machine.sh("systemctl daemon-reload; systemctl start waypost; systemctl reload waypost; waypost doctor");
    assert_eq!(machine.sh("waypost recv orders"), "crates");
}

#[test]
fn commands_run_as_root_create_files_owned_by_the_service() {
    let machine = Machine::boot();
    machine.sh(&format!("dpkg -i {}; touch /var/lib/waypost/roots-own", machine.upload(&package(1))));
    machine.sh("waypost init --site hq --http 127.0.0.1:7480
        waypost agent & until waypost send orders kept; do sleep 0.1; done; kill -KILL $!");
    assert_eq!(machine.sh("find /var/lib/waypost ! -user waypost"), "/var/lib/waypost/roots-own\n");
    assert_eq!(machine.sh("systemctl start waypost; waypost recv orders"), "kept");
}

#[test]
fn package_has_a_changelog_and_the_notices_of_its_libraries() {
    let machine = Machine::boot();
    machine.sh(&format!("dpkg --path-include '/usr/share/doc/*' -i {}", machine.upload(&package(1))));
    let version =
        "zcat /usr/share/doc/waypost/changelog.Debian.gz | dpkg-parsechangelog -l - -S Version 2>&1";
    assert_eq!(machine.sh(version), concat!(env!("CARGO_PKG_VERSION"), "-1\n"));
    let copyright = machine.sh("cat /usr/share/doc/waypost/copyright");
    for notice in ["==== quinn ", "==== redb ", "librdkafka/LICENSES.txt", "zstd/LICENSE"] {
        assert!(copyright.contains(notice), "{notice}");
    }
    assert!(!copyright.contains("==== ureq "), "a crate that only the tests use is listed");
}

#[test]
fn man_pages_and_completions_are_installed() {
    let machine = Machine::boot();
    machine.sh(&format!("dpkg -i {}", machine.upload(&package(1))));
    assert!(machine.sh("man waypost").contains("waypost-send(1)"));
    assert!(machine.sh("man waypost-dead-retry").contains("--all"));
    assert_eq!(
        machine.sh("for it in /usr/share/man/man1/waypost*; do man --warnings -l $it 2>&1 >/dev/null; done"),
        ""
    );
    let complete = "source /usr/share/bash-completion/completions/waypost
        COMP_WORDS=(waypost send --prio) COMP_CWORD=2; _waypost waypost --prio send; echo $COMPREPLY";
    assert_eq!(machine.shell("bash").stdin(complete).ok(), "--priority\n");
}
