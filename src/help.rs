//! The layout of `waypost --help`. It describes the few commands that a newcomer needs, and lists the others by subject.

use std::fmt::Write;

use clap::Command;

/// The commands that the tutorial starts with, in the order of their first use.
const FIRST: [&str; 11] =
    ["demo", "init", "invite", "join", "agent", "send", "recv", "call", "serve", "status", "doctor"];

const SUBJECTS: [(&str, &[&str]); 9] = [
    ("Messages", &["poll", "trace", "cancel", "ack", "nack", "reject", "extend", "reply"]),
    ("Topics", &["publish", "subscribe", "subscription", "retained", "list"]),
    ("Backlogs", &["queue", "outbox", "dead", "replies", "losses", "drain"]),
    ("Network", &["sites", "routes", "links", "link", "ping", "export", "import"]),
    ("Members", &["members", "appoint", "revoke", "key", "fleet"]),
    ("This site", &["check", "reload", "logs", "backup", "restore", "store"]),
    ("Doors", &["token", "ior"]),
    ("Planning", &["sim", "bench"]),
    ("Shell", &["completions", "man"]),
];

/// Replaces clap's single list of commands in the help of `waypost` itself.
pub(crate) fn grouped(waypost: Command) -> Command {
    let (heading, literal) = (*waypost.get_styles().get_header(), *waypost.get_styles().get_literal());
    let mut lists = format!("{heading}Commands to start with:{heading:#}\n");
    for name in FIRST {
        let about =
            waypost.find_subcommand(name).and_then(Command::get_about).expect("a test checks the names");
        let _ = writeln!(lists, "  {literal}{name:<11}{literal:#}{about}");
    }
    let _ = writeln!(lists, "\n{heading}More commands, which `waypost help COMMAND` describes:{heading:#}");
    for (subject, names) in SUBJECTS {
        let _ = writeln!(lists, "  {subject:<11}{literal}{}{literal:#}", names.join(", "));
    }
    waypost.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{lists}\n{heading}Options:{heading:#}\n{{options}}{{after-help}}"
    ))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::{FIRST, SUBJECTS};

    #[test]
    fn help_lists_every_command_once() {
        let waypost = crate::Cli::command();
        let mut commands = Vec::from_iter(waypost.get_subcommands().map(clap::Command::get_name));
        let mut listed = [&FIRST[..], &SUBJECTS.map(|(_, names)| names).concat()].concat();
        commands.sort_unstable();
        listed.sort_unstable();
        assert_eq!(listed, commands);
    }
}
