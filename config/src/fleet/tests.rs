use super::*;

const FILE: &str = r#"
[sites."*".queue.orders]
max_attempts = 9
max_messages = 100

[sites.shop-7.queue.orders]
max_attempts = 1

[sites."Shop-*".queue.orders]
max_attempts = 5

[[sites."Shop-*".peer]]
address = "new.example.com:7400"

[[sites."Shop-*".subscription]]
pattern = "prices.#"
queue = "prices"
"#;

fn part(file: &str, site: &str) -> String {
    FleetFile::parse(file).unwrap().part_for(&site.parse().unwrap()).unwrap()
}

#[test]
fn most_specific_pattern_wins_key_by_key() {
    let limits = |site| {
        let orders = combine("", &part(FILE, site)).unwrap().queues.into_values().next().unwrap();
        (orders.max_attempts.unwrap().get(), orders.max_messages.unwrap().get())
    };
    assert_eq!(["depot", "shop-1", "shop-7"].map(limits), [(9, 100), (5, 100), (1, 100)]);
    assert!(!part(FILE, "depot").contains("prices"));
}

#[test]
fn fleet_wins_over_the_site_and_replaces_its_peers_and_other_tables_add_up() {
    let own = "[queue.orders]\nmax_attempts = 2\naudit = true\n[[peer]]\naddress = 'old.example.com:7400'\n\
               [[subscription]]\npattern = 'prices.#'\nqueue = 'prices'\n[[subscription]]\npattern = 'news'\nqueue = 'news'";
    let config = combine(own, &part(FILE, "shop-1")).unwrap();
    let orders = config.queues.values().next().unwrap();
    assert_eq!((orders.max_attempts.unwrap().get(), orders.audit), (5, Some(true)));
    assert_eq!(
        Vec::from_iter(config.peers.iter().map(|it| it.address.to_string())),
        ["new.example.com:7400"]
    );
    assert_eq!(Vec::from_iter(config.subscriptions.iter().map(|it| it.queue.as_str())), ["prices", "news"]);

    let opted_out = format!("remote_admin = false\n{own}");
    assert_eq!(combine(&opted_out, &part(FILE, "shop-1")).unwrap(), Config::parse(&opted_out).unwrap());
}

#[test]
fn errors_name_their_lines() {
    for (file, line, text) in [
        ("\n[sites.a.queue.q]\nmax_atempts = 1", 3, "did you mean \"max_attempts\""),
        ("[site.a]", 1, "did you mean \"sites\""),
        ("[sites.a]\n\nlisten = '[::]:1'", 3, "cannot be set by a fleet file"),
        ("\n[sites.'a b']", 2, "no pattern of sites"),
        ("\n[[sites.a.peer]]\ncost = 1", 2, "\"address\" is missing"),
        ("confirm_within = '1ms'", 1, "at least 1s"),
    ] {
        let error = FleetFile::parse(file).err().unwrap();
        assert!(error.line == line && error.message.contains(text), "{file}: {error}");
    }
}

#[test]
fn programs_and_files_need_the_sites_own_consent() {
    for part in
        ["[[trigger]]\nqueue = 'q'\ncommand = ['true']", "[[peer]]\naddress = 'a:1'\nproxy_file = 'site.key'"]
    {
        assert!(check_part(&Config::default(), part).unwrap_err().contains("fleet_host_access"));
        assert_eq!(combine("", part).unwrap(), Config::default());
        let consenting = combine("fleet_host_access = true", part).unwrap();
        assert_eq!(
            (check_part(&consenting, part), consenting.triggers.len() + consenting.peers.len()),
            (Ok(()), 1)
        );
    }
}

#[test]
fn differences_show_that_a_secret_changes_and_not_what_it_is() {
    let with = |secret: &str, attempts: u32| {
        format!(
            "queue.'a.b'.max_attempts = {attempts}\n[[peer]]\naddress = 'a:1'\nproxy = 'socks5://me:{secret}@proxy:1080'\n\
             [[webhook]]\nqueue = 'q'\nurl = 'https://example.com/hook'\nheaders = {{ x-key = '{secret}' }}"
        )
    };
    let lines = differences(&with("hush", 1), &with("quiet", 2));
    assert_eq!(lines.len(), 6, "{lines:?}");
    assert!(lines.contains(&"+ queue.\"a.b\".max_attempts = 2".into()), "{lines:?}");
    assert!(lines.iter().all(|line| !line.contains("hush") && !line.contains("quiet")), "{lines:?}");
    assert_eq!(differences(&with("hush", 1), &with("hush", 1)), [""; 0]);
}
