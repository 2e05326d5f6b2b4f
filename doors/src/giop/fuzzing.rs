//! The entry points for fuzzing the GIOP parser without a connection.

use super::ingress::policies::CallPolicy;
use super::ticket::Ticket;
use super::wire::{
    Assembled, Assembler, Dialect, Exception, Frame, Kind, Locate, Order, Reply, Request, Version, Writer,
};

/// The assembler's limit in bytes, which is small enough for a fuzzer to reach.
const LIMIT: usize = 1024;

/// Parses a stream, `step` bytes at a time, and does everything that either end does with it. Returns how many heads
/// were read.
pub fn stream(bytes: &[u8], step: usize) -> usize {
    let (mut assembler, mut heads) = (Assembler::new(LIMIT), 0);
    for mut input in bytes.chunks(step) {
        while !input.is_empty() {
            match assembler.feed(&mut input) {
                Ok(Some(Assembled::Whole(frame))) => {
                    assert_eq!(
                        Frame::read(frame.bytes()).ok().as_ref(),
                        Some(&frame),
                        "an assembled frame parses again"
                    );
                    heads += usize::from(message(&frame));
                }
                Ok(Some(Assembled::TooLarge(start))) => drop(Request::read(&start)),
                Ok(None) => assert!(input.is_empty()),
                Err(_) => return heads,
            }
            assert!(assembler.buffered() <= LIMIT);
        }
    }
    heads
}

fn message(frame: &Frame) -> bool {
    let _ = Locate::read(frame).map(|locate| (locate.answer(), locate.write()));
    let _ = Reply::readdress(frame.clone(), 1);
    let Ok(mut request) = Request::read(frame) else {
        return Reply::read(frame).map(|reply| reply.system_exception()).is_ok();
    };
    let _ = (
        request.code_sets(),
        CallPolicy::default().follow(&request),
        Ticket::split(request.key).0.map(Ticket::is_too_old),
    );
    let arguments = |frame: &Frame| {
        let at = Request::read(frame).expect("what is written can be read").arguments().position();
        frame.bytes()[at..].to_vec()
    };
    request.key = b"another";
    assert_eq!(arguments(&request.write()), arguments(frame));
    true
}

/// Valid streams in every dialect: a request with every policy, the same request in fragments, and the other kinds of
/// message.
pub fn samples() -> Vec<Vec<u8>> {
    let sample = |dialect @ Dialect { version, order }| {
        let policy = Writer::encapsulation(order).u16(1).u16(2).u16(0).u32(0).u32(0).into_bytes();
        let policies = Vec::from_iter((25..=35).map(|tag| (tag, &policy[..])));
        let policies = Writer::encapsulation(order).list(&policies).into_bytes();
        let (head, contexts, key) =
            (dialect.begin(Kind::Request), [(7, &policies[..])], Ticket::mint().before(b"key"));
        let head = match version {
            Version::V1_2 => head.u32(9).raw(&[3, 0, 0, 0]).u16(0).octets(&key).string(b"op").list(&contexts),
            _ => head.list(&contexts).u32(9).raw(&[1]).octets(&key).string(b"op").octets(b"me"),
        };
        let request = Frame::of(head.align(8).raw(&[7; 8])).into_bytes();
        let mut pieces = request.clone();
        if version > Version::V1_0 {
            pieces[6] |= 2;
            pieces.extend(Frame::of(dialect.begin(Kind::Fragment).u32(9).u32(1)).bytes());
        }
        let others = [
            Request::opener(dialect, 2, b"key", "1,2".parse().expect("they are numbers")),
            Locate { dialect, id: 3, key: Some(b"key") }.write(),
            Exception::reply_expired().reply(dialect, 2),
            Frame::of(dialect.begin(Kind::Cancel).u32(9)),
        ];
        [request, pieces, others.map(Frame::into_bytes).concat()]
    };
    let versions = [Version::V1_0, Version::V1_1, Version::V1_2].into_iter();
    versions
        .flat_map(|version| [Order::Big, Order::Little].map(|order| Dialect { version, order }))
        .flat_map(sample)
        .collect()
}
