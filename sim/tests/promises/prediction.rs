//! Tests of how accurately an agent predicts a message's delay. Run with `--nocapture` to print the figures for the
//! documentation.

use std::time::Duration;

use waypost_core::{Contract, Level};
use waypost_mcl::{Priority, Qos};
use waypost_sim::world::Line;

use crate::mesh::{Mesh, secs};

/// The sorted ratios of predicted to true delay, for messages sent across two hops every 10 s while `load` adds
/// traffic.
fn ratios(load: impl Fn(&mut Mesh, u64)) -> Vec<f64> {
    // The agent reports its prediction only when it cannot meet a contract, so use one that can never be met.
    let never = Contract {
        expected: Duration::ZERO,
        maximum: Duration::ZERO,
        priority: Priority::Normal,
        level: Level::Negotiated(None),
    };
    let mut mesh = Mesh::with("a-b b-c d-b", |site| {
        site.settings.contracts = [("never".parse().unwrap(), never.clone())].into()
    });
    mesh.open("b-c", Line { delay: Duration::from_millis(300), rate: 32_000.0, loss: 0.01 });
    let mut probes = Vec::new();
    for round in 0..200 {
        load(&mut mesh, round);
        mesh.world.run_for(secs(3));
        probes.extend(mesh.send_with("a", "orders@c", 1, |options| {
            options.qos = Some(Qos::Contract("never".parse().unwrap()))
        }));
        mesh.world.run_for(secs(7));
    }
    mesh.settles_within(3600);
    let entries = probes[20..].iter().map(|&serial| mesh.world.ledger().entry(serial));
    let mut ratios: Vec<_> = entries
        .map(|it| it.predicted.unwrap().div_duration_f64(it.delivered.unwrap() - it.submitted))
        .collect();
    ratios.sort_by(f64::total_cmp);
    ratios
}

fn percentiles(case: &str, load: impl Fn(&mut Mesh, u64)) -> [f64; 3] {
    let ratios = ratios(load);
    let found = [10, 50, 90].map(|percent| ratios[ratios.len() * percent / 100]);
    println!("{case}: predicted / true delay at p10, p50, p90 = {found:.2?}");
    found
}

#[test]
fn prediction_is_close_on_an_idle_path() {
    let [low, _, high] = percentiles("idle", |_, _| {});
    assert!(low > 0.7 && high < 1.5);
}

#[test]
fn prediction_is_close_behind_own_bursts() {
    let [low, _, high] = percentiles("own bursts", |mesh, round| {
        if round % 10 == 0 {
            mesh.send("a", "orders@c", 2500);
        }
    });
    assert!(low > 0.5 && high < 2.0);
}

#[test]
fn prediction_is_close_on_average_behind_other_bursts() {
    let [_, median, _] = percentiles("another site's bursts", |mesh, round| {
        if round % 10 == 0 {
            mesh.send("d", "orders@c", 2500);
        }
    });
    assert!((0.25..4.0).contains(&median));
}
