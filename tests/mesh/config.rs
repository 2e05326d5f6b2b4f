//! Tests how `waypost check` prints and validates the policy in a config: aging, queues, rules and contracts.

use std::fs;

use serde_json::json;

use crate::harness::{Mesh, waypost};

const GOLD: &str = "[contract.gold]\nexpected = '1s'\nmaximum = '5s'\n";
const RULE: &str = "[[rule]]\nmatch = 'orders'\n";

#[test]
fn check_prints_policy_with_its_defaults() {
    let hq = Mesh::new().found("hq");
    let config = hq.json("check --json");
    assert_eq!((&config["aging"], &config["aging_share"]), (&json!("1m"), &json!(0.25)));

    hq.set("aging = '2 hours'");
    hq.configure(&format!("{GOLD}{RULE}QoS = 'Gold'\nto = '*@Backup'"));
    let config = hq.json("check --json");
    assert_eq!(config["aging"], "2h");
    assert_eq!(config["contract"]["gold"]["priority"], "normal");
    let rule = &config["rule"][0];
    assert_eq!([&rule["match"], &rule["qos"], &rule["to"]], ["orders@*", "gold", "*@backup"]);
}

#[test]
fn invalid_policy_is_refused_with_line_and_remedy() {
    let tin = GOLD.replace("gold", "tin");
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, line, fragment) in [
        ("aging = '0s'".to_owned(), 1, "from 1ms to ten years"),
        ("aging = 60".into(), 1, "with its unit"),
        ("aging = '5M'".into(), 1, "minutes or months"),
        ("\naging_share = 25".into(), 2, "a number from 0 to 1"),
        ("aging_share = nan".into(), 1, "a number from 0 to 1"),
        ("[queue.a]\nauto_create = false".into(), 2, "move it above the first table"),
        ("[Queue.A]\n\nWhen_Full = 'refuse'".into(), 3, "add max_messages or max_bytes"),
        ("[queue.a]\nmax_messages = 1\nwhen_full = 'drop'".into(), 3, "`refuse` or `drop-oldest`"),
        ("[queue.a]\nmax_attempts = 0".into(), 2, "a positive whole number"),
        ("[[rule]]\nttl = '1s'".into(), 1, "\"match\" is missing"),
        ("[[rule]]\nmatch = 'a@b@c'".into(), 2, "is not a pattern"),
        ("[[rule]]\nmatch = 'a@'".into(), 2, "it is empty"),
        (format!("{RULE}ttl = '1s'\n{RULE}via = []"), 4, "sets nothing; add"),
        (format!("{RULE}priority = 'urgent'"), 3, "`very-high`"),
        (format!("{RULE}ttl = '11 years'"), 3, "to ten years"),
        (format!("{RULE}qos = 'gold'"), 3, "add a [contract.gold] table"),
        (format!("{GOLD}{RULE}qos = 'golf'"), 6, "did you mean \"gold\"?"),
        (format!("{RULE}via = ['a']\navoid = ['A']"), 4, "take it off the sites to avoid"),
        (format!("{RULE}to = '*@a'\navoid = ['a']"), 4, "take it off the sites to avoid"),
        ("[[rule]]\nmatch = '*@a'\navoid = ['a']".into(), 3, "take it off the sites to avoid"),
        (format!("site = 'a'\n{RULE}avoid = ['a']"), 4, "take it off the sites to avoid"),
        (format!("{RULE}via = ['a', 'b']\nmax_hops = 1"), 4, "at least 2 hops"),
        (format!("{RULE}to = 'here'\nvia = ['a']"), 3, "takes no route"),
        (format!("{RULE}to = '*@*'"), 3, "changes nothing"),
        (format!("{RULE}to = 'a*@b'"), 3, "* for a part that stays"),
        (format!("{RULE}ttl = '1s'\n").repeat(1001), 3001, "at most 1000 [[rule]] tables"),
        (GOLD.replace("1s", "6s"), 2, "above the maximum (5s)"),
        (GOLD.replace("gold", "Assured"), 1, "another name"),
        (GOLD.replace("gold", "best-effort"), 1, "another name"),
        (format!("{GOLD}level = 'firm'"), 4, "`guaranteed` or `negotiated`"),
        (format!("{GOLD}fallback = 'tin'"), 4, "add a [contract.tin] table"),
        (format!("{GOLD}fallback = 'assured'"), 4, "leave the key out"),
        (format!("{GOLD}level = 'guaranteed'\nfallback = 'tin'\n{tin}"), 5, "never steps down"),
        (format!("{GOLD}fallback = 'gold'"), 4, "loop (gold -> gold)"),
        (format!("{GOLD}fallback = 'tin'\n{tin}fallback = 'gold'"), 4, "loop (gold -> tin -> gold)"),
    ] {
        fs::write(&file, text).unwrap();
        waypost("check").arg(file.path()).run().fails(1, fragment).fails(1, &format!("line {line}:"));
    }
}
