//! Message bodies for the benchmark. They do not compress, alone or together, and can be verified without keeping a
//! copy.
//!
//! A body is the message's number, scrambled, followed by a pseudo-random sequence seeded with that number.

use std::iter::once;

const WORD: usize = size_of::<u64>();

/// The size of the smallest body, which holds only the message's number.
pub(super) const SMALLEST: usize = WORD;

/// An odd factor, and its inverse modulo 2^64.
const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;
const UNSCRAMBLE: u64 = 0xf1de_83e1_9937_733d;
const _: () = assert!(SCRAMBLE.wrapping_mul(UNSCRAMBLE) == 1);

/// XORs the high half of a word into the low half. The function is its own inverse.
fn fold(word: u64) -> u64 {
    word ^ (word >> 32)
}

/// The words of a body. The generator is wyrand: each word takes one multiplication, and none depends on the previous
/// word.
fn words(number: u64) -> impl Iterator<Item = [u8; WORD]> {
    let first = fold(number.wrapping_mul(SCRAMBLE));
    let rest = (1..u64::MAX).map(move |place| {
        let state = first.wrapping_add(place.wrapping_mul(0xa076_1d64_78bd_642f));
        let product = u128::from(state) * u128::from(state ^ 0xe703_7ed1_a0b4_28db);
        (product >> 64) as u64 ^ product as u64
    });
    once(first).chain(rest).map(u64::to_le_bytes)
}

pub(super) fn make(number: u64, size: usize) -> Vec<u8> {
    let mut body = words(number).take(size.div_ceil(WORD)).collect::<Vec<_>>().into_flattened();
    body.truncate(size);
    body
}

/// Returns the message's number if `body` is exactly what [`make`] returns for that number and `size`.
pub(super) fn check(body: &[u8], size: usize) -> Option<u64> {
    let (whole, tail) = body.as_chunks::<WORD>();
    let number = fold(u64::from_le_bytes(*whole.first()?)).wrapping_mul(UNSCRAMBLE);
    let mut expected = words(number);
    let intact = body.len() == size
        && whole.iter().zip(&mut expected).all(|(word, expected)| *word == expected)
        && expected.next()?.starts_with(tail);
    intact.then_some(number)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn check_returns_the_number_only_of_an_intact_body() {
        for (number, size) in [(0, 16), (1, 21), (u64::MAX, 256), (7 << 48, 257)] {
            let body = make(number, size);
            assert_eq!(check(&body, size), Some(number));
            assert_eq!(check(&body[..size - 1], size), None);
            for place in 0..size {
                let mut changed = body.clone();
                changed[place] ^= 1;
                assert_eq!(check(&changed, size), None, "byte {place} of {size}");
            }
        }
    }

    #[test]
    fn bodies_have_no_repeats_and_uniformly_distributed_bytes() {
        let all: Vec<u8> = (1..=1000).flat_map(|number| make(number, 256)).collect();
        assert_eq!(all.windows(6).collect::<HashSet<_>>().len(), all.len() - 5);
        let mut counts = [0; 256];
        all.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        assert!(counts.iter().all(|count| (850..1150).contains(count)), "{counts:?}");
    }
}
