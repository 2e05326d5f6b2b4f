//! A structure-aware mutator for scripts.
//!
//! Most of its changes leave the script decodable. Blind changes would seldom get past the first length or hash.

use bytes::Bytes;
use libfuzzer_sys::fuzzer_mutate;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use waypost_core::fuzzing::{self, Visit};
use waypost_mcl::protocol::{Request, RequestId};
use waypost_mcl::wire;

use super::{Hello, Script, Step};

/// Values near which arithmetic tends to overflow.
const EDGES: [u64; 6] =
    [0, u16::MAX as u64, u32::MAX as u64, u64::MAX / 1_000_000, i64::MAX as u64, u64::MAX];

/// How many times to try for a change that still decodes. A try costs far less than running the script.
const DRAWS: usize = 8;

/// The maximum number of changes for each run. Most changes are harmless and a run is slow, so several are made at
/// once.
const CHANGES: usize = 8;

pub(crate) fn mutate(script: &[u8], is_own: fn(&Step) -> bool, seed: u32) -> Option<Bytes> {
    let (site, mut steps) = wire::decode::<Script>(script).ok()?;
    let rng = &mut StdRng::seed_from_u64(seed.into());
    for _ in 0..rng.random_range(1..=CHANGES) {
        rewrite(&mut steps, is_own, rng)?;
    }
    Some(wire::encode(&(site, steps)))
}

fn rewrite(steps: &mut Vec<Step>, is_own: fn(&Step) -> bool, rng: &mut StdRng) -> Option<()> {
    let own = (0..steps.len()).filter(|&at| is_own(&steps[at])).choose(rng)?;
    let (any, later) = (rng.random_range(0..steps.len()), rng.random_range(own..=steps.len()));
    match rng.random_range(0..20) {
        0 => drop(steps.remove(any)),
        1 => steps.insert(later, steps[any].clone()),
        2 => steps.insert(later, Step::Wait(1 << rng.random_range(0..32))),
        3 => steps.insert(
            later,
            [Step::Restart, Step::Leave(0), Step::Unlink(rng.random_range(0..3))].choose(rng)?.clone(),
        ),
        4..10 => steps.insert(later, changed(&steps[own], rng)),
        _ => steps[own] = changed(&steps[own], rng),
    }
    Some(())
}

/// Calls `visit` on each encoded value in a step, and returns how many of them decode.
fn visit_encodings(step: &mut Step, visit: Visit<'_>) -> usize {
    match step {
        Step::Frame(_, frame) => fuzzing::frame(frame, visit),
        Step::Import(page) => fuzzing::page(page, visit),
        Step::Link(_, hello) => {
            visit(hello);
            wire::decode::<Hello>(hello).is_ok().into()
        }
        Step::Request(_, frame) => {
            visit(frame);
            wire::decode::<(RequestId, Request)>(frame).is_ok().into()
        }
        Step::Row(key, value) => {
            [key, value].into_iter().for_each(visit);
            0
        }
        _ => 0,
    }
}

fn changed(step: &Step, rng: &mut StdRng) -> Step {
    let (mut parts, mut new) = (0, step.clone());
    let decoded = visit_encodings(&mut new, &mut |_| parts += 1);
    for _ in 0..DRAWS {
        let mut places = (0..).map({
            let chosen = rng.random_range(0..parts);
            move |place| place == chosen
        });
        new = step.clone();
        let mut visit = |part: &mut Bytes| {
            if places.next() == Some(true) {
                *part = change(part.to_vec(), rng).into();
            }
        };
        if visit_encodings(&mut new, &mut visit) >= decoded {
            break;
        }
    }
    new
}

/// Replaces the number at a random offset by one near its old value or near an [edge](EDGES), or lets libFuzzer mutate
/// the bytes.
fn change(mut bytes: Vec<u8>, rng: &mut StdRng) -> Vec<u8> {
    let (size, at) = (bytes.len(), rng.random_range(0..=bytes.len()));
    let Some((old, rest)) = wire::decode_first::<u64>(&bytes[at..]).ok().filter(|_| rng.random_bool(0.75))
    else {
        bytes.resize(size + 16, 0);
        let size = fuzzer_mutate(&mut bytes, size, size + 16);
        bytes.truncate(size);
        return bytes;
    };
    let near = if rng.random() { old } else { EDGES[rng.random_range(0..EDGES.len())] };
    [&bytes[..at], &wire::encode(&near.saturating_add_signed(rng.random_range(-2..=2))), rest].concat()
}
