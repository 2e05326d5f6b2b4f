//! The form in which letters and parts are stored and carried: a tag, and then the bytes, compressed if that pays.

use bytes::Bytes;

/// The first byte of a body. The numbers are part of the formats.
pub(crate) const PLAIN: u8 = 0;
const ZSTD: u8 = 1;

/// Below this size there is too little to gain.
const SMALLEST: usize = 128;

/// The fastest level. It gives up quickly on what does not compress.
const LEVEL: i32 = 1;

/// The compressed form of a plain body, if that is at least an eighth smaller.
pub(crate) fn compress(plain: &[u8]) -> Option<Vec<u8>> {
    let data = plain.get(1..).filter(|data| data.len() >= SMALLEST)?;
    let compressed =
        zstd::bulk::compress(data, LEVEL).ok().filter(|it| it.len() <= data.len() - data.len() / 8)?;
    Some([&[ZSTD], &compressed[..]].concat())
}

/// The bytes in a body, unless it is malformed or they are more than `limit`.
pub(crate) fn unpack(body: &Bytes, limit: usize) -> Option<Bytes> {
    match body.split_first()? {
        (&PLAIN, data) if data.len() <= limit => Some(body.slice(1..)),
        (&ZSTD, data) => {
            // What it claims decides the buffer, and the buffer bounds the work.
            let size = zstd::zstd_safe::get_frame_content_size(data).ok()??;
            zstd::bulk::decompress(data, usize::try_from(size).ok().filter(|&size| size <= limit)?)
                .ok()
                .map(Bytes::from)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn only_what_pays_is_compressed_and_unpacking_is_bounded() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let noise: Vec<u8> = [PLAIN].into_iter().chain((0..9999).map(|_| rng.random())).collect();
        assert_eq!((compress(&noise), compress(&[PLAIN; 100])), (None, None));

        let bomb = Bytes::from(compress(&vec![PLAIN; 1 + (64 << 20)]).unwrap());
        assert!(bomb.len() < 4096 && unpack(&bomb, 1 << 20).is_none());
        let body = Bytes::from(compress(&[PLAIN; 1001]).unwrap());
        assert_eq!((unpack(&body, 1000), unpack(&body, 999)), (Some(vec![0; 1000].into()), None));
        // A second frame cannot smuggle in more than the first has claimed.
        assert_eq!(unpack(&[&body[..], &body[1..]].concat().into(), 4000), None);
        assert_eq!((unpack(&body.slice(..body.len() - 1), 1000), unpack(&Bytes::new(), 9)), (None, None));
    }
}
