//! Tests of GIOP parsing and rewriting in every dialect: alignment, fragments, size limits and mutated input.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::giop::Reference;

fn dialects() -> impl Iterator<Item = Dialect> {
    let versions = [Version::V1_0, Version::V1_1, Version::V1_2];
    versions
        .into_iter()
        .flat_map(|version| [Order::Big, Order::Little].map(|order| Dialect { version, order }))
}

fn noise(random: &mut StdRng, most: usize) -> Vec<u8> {
    (0..random.random_range(0..=most)).map(|_| random.random()).collect()
}

fn request(dialect: Dialect, key: &[u8], context: &[u8], arguments: &[u8]) -> Frame {
    let (head, contexts) = (dialect.begin(Kind::Request), [(77, context)]);
    let head = match dialect.version {
        Version::V1_2 => {
            head.u32(9).raw(&[3, 0, 0, 0]).u16(0).octets(key).string(b"op").list(&contexts).align(8)
        }
        _ => head.list(&contexts).u32(9).raw(&[1]).octets(key).string(b"op").octets(b"me"),
    };
    Frame::of(head.raw(arguments))
}

/// Splits a message into two fragments at `at`, which must be a multiple of 8.
fn split(frame: &Frame, at: usize) -> Vec<u8> {
    let (dialect, (start, rest)) = (frame.dialect, frame.bytes().split_at(at));
    let mut first = Frame::of(Writer::new(dialect.order).raw(start)).into_bytes();
    first[6] |= 2;
    let fragment = dialect.begin(Kind::Fragment);
    let fragment = if dialect.version == Version::V1_2 { fragment.u32(9) } else { fragment };
    [first, Frame::of(fragment.raw(rest)).into_bytes()].concat()
}

#[test]
fn a_new_key_moves_the_arguments_by_a_multiple_of_eight() {
    let mut random = StdRng::seed_from_u64(1);
    for dialect in dialects().flat_map(|dialect| [dialect; 200]) {
        let [old_key, key, context, arguments] = [(); 4].map(|()| noise(&mut random, 30));
        let before = request(dialect, &old_key, &context, &arguments);
        let mut head = Request::read(&before).unwrap();
        let offset = head.arguments().position();
        (head.key, head.id) = (&key, 1234);

        let after = Frame::read(head.write().bytes()).unwrap();
        let head = Request::read(&after).unwrap();
        assert_eq!((head.key, head.id, head.operation), (&key[..], 1234, &b"op"[..]));
        assert_eq!(after.bytes()[head.arguments().position()..], arguments);
        assert!(arguments.is_empty() || head.arguments().position() % 8 == offset % 8);
    }
}

#[test]
fn fragments_are_joined_in_giop_1_2_and_kept_apart_in_1_1() {
    for dialect in dialects().filter(|dialect| dialect.version > Version::V1_0) {
        let whole = request(dialect, b"key", b"", &[7; 100]);
        let pieces = split(&whole, 96);
        let read = Frame::read(&pieces).unwrap();
        let expected = if dialect.version == Version::V1_2 { whole.bytes() } else { &pieces };
        assert_eq!(read.bytes(), expected);
        assert_eq!(Request::read(&read).unwrap().write().bytes(), expected);
    }
}

#[test]
fn message_over_the_limit_is_skipped_and_the_next_is_read() {
    for dialect in dialects().filter(|dialect| dialect.version > Version::V1_0) {
        let small = request(dialect, b"key", b"", b"");
        let large = request(dialect, b"key", b"", &[7; 400]);
        for large in [split(&large, 96), split(&large, 400), large.into_bytes()] {
            let (mut assembler, stream) = (Assembler::new(200), [&large, small.bytes()].concat());
            let mut input = &stream[..];
            let Ok(Some(Assembled::TooLarge(start))) = assembler.feed(&mut input) else {
                panic!("the large message was not refused")
            };
            assert_eq!((Request::read(&start).unwrap().id, assembler.buffered()), (9, 0));
            assert!(matches!(assembler.feed(&mut input), Ok(Some(Assembled::Whole(next))) if next == small));
            assert!(assembler.is_idle());
        }
    }
}

fn mutate(random: &mut StdRng, bytes: &mut Vec<u8>) {
    for _ in 0..random.random_range(0..4) {
        let at = random.random_range(0..bytes.len());
        match random.random_range(0..5) {
            0 => bytes[at] = random.random(),
            1 => bytes[at] = [0, 1, 2, 3, 7, 0x7f, 0xff][random.random_range(0..7)],
            2 => bytes[at] ^= 1 << random.random_range(0..8),
            3 => bytes.truncate(at + 1),
            _ => drop(bytes.splice(at..at, noise(random, 9))),
        }
    }
}

/// Does everything that the door does with a message, and returns whether it was a request.
fn use_fully(frame: Frame) -> bool {
    let _ = Locate::read(&frame).map(|locate| (locate.answer(), locate.write()));
    let _ = Reply::read(&frame).map(|reply| reply.system_exception());
    let _ = Reply::readdress(frame.clone(), 1);
    let Ok(mut request) = Request::read(&frame) else { return false };
    let _ = (request.code_sets(), request.policies(), request.arguments().string());
    request.key = b"another";
    assert!(Request::read(&request.write()).is_ok());
    true
}

#[test]
fn mutated_messages_never_panic_the_parser_or_outgrow_its_limit() {
    const LIMIT: usize = 300;
    let (mut requests, mut errors) = (0, 0);
    for seed in 0..5000 {
        let mut random = StdRng::seed_from_u64(seed);
        for dialect in dialects() {
            let call = request(dialect, &noise(&mut random, 9), &noise(&mut random, 9), &[1; 90]);
            let mut stream = match random.random_range(0..6) {
                0 if dialect.version > Version::V1_0 => split(&call, 8 * random.random_range(2..16)),
                1 => Request::opener(dialect, 2, b"key", "1,2".parse().unwrap()).into_bytes(),
                2 => Locate { dialect, id: 2, key: Some(b"key") }.write().into_bytes(),
                3 => Exception::reply_expired().reply(dialect, 2).into_bytes(),
                4 => Frame::of(dialect.begin(Kind::Cancel).u32(9)).into_bytes(),
                _ => Vec::new(),
            };
            stream.extend(call.bytes());
            mutate(&mut random, &mut stream);

            let mut assembler = Assembler::new(LIMIT);
            'stream: for mut input in stream.chunks(random.random_range(1..300)) {
                while !input.is_empty() {
                    match assembler.feed(&mut input) {
                        Ok(Some(Assembled::Whole(it) | Assembled::TooLarge(it))) => {
                            requests += u32::from(use_fully(it))
                        }
                        Ok(None) => assert!(input.is_empty(), "seed {seed}"),
                        Err(_) => {
                            errors += 1;
                            break 'stream;
                        }
                    }
                    assert!(assembler.buffered() <= LIMIT, "seed {seed}");
                }
            }
        }
    }
    assert!(requests > 10_000 && errors > 3000, "{requests} requests and {errors} errors");
}

#[test]
fn a_mutated_reference_is_refused_or_leads_to_the_door() {
    let ior = "key".parse::<Reference>().unwrap().ior("server", 1, true);
    let mut random = StdRng::seed_from_u64(2);
    for _ in 0..5000 {
        let mut bytes = hex::decode(&ior[4..]).unwrap();
        mutate(&mut random, &mut bytes);
        if let Ok(reference) = format!("IOR:{}", hex::encode(bytes)).parse::<Reference>() {
            let proxy = reference.ior("door", 2, false);
            assert!(proxy.contains(&hex::encode(b"door\0")) && proxy.parse::<Reference>().is_ok());
        }
    }
}
