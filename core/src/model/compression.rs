//! The compression of bodies. A body is stored and sent as a tag byte and then its data, which is compressed if that
//! saves enough. The origin packs a body once, and relays pass it on without unpacking it.

use bytes::Bytes;

/// The tags, which are part of the stored and wire formats.
pub(crate) const PLAIN: u8 = 0;
const ZSTD: u8 = 1;

/// This bit is added to the tag when the data is encrypted.
pub(crate) const ENCRYPTED: u8 = 2;

/// Data of fewer bytes than this is not worth compressing.
const SMALLEST: usize = 128;

/// The fastest standard zstd level, which gives up quickly on data that does not compress.
const LEVEL: i32 = 1;

pub(crate) fn is_encrypted(body: &[u8]) -> bool {
    body.first().is_some_and(|tag| tag & ENCRYPTED != 0)
}

/// Turns a plain body into the body to store and send, which is compressed if that is allowed and worthwhile.
pub(crate) fn pack(plain: Vec<u8>, may_compress: bool) -> Vec<u8> {
    may_compress.then(|| compress(&plain)).flatten().unwrap_or(plain)
}

/// Compresses a plain body, unless that saves less than an eighth.
fn compress(plain: &[u8]) -> Option<Vec<u8>> {
    let data = plain.get(1..).filter(|data| data.len() >= SMALLEST)?;
    let most = data.len() - data.len() / 8;
    let compressed = zstd::bulk::compress(data, LEVEL).ok().filter(|it| it.len() <= most)?;
    Some([&[ZSTD], &compressed[..]].concat())
}

/// Returns the data in a body, unless the body is malformed or the data exceeds `limit` bytes.
pub(crate) fn unpack(body: &Bytes, limit: usize) -> Option<Bytes> {
    match body.split_first()? {
        (&PLAIN, data) if data.len() <= limit => Some(body.slice(1..)),
        (&ZSTD, data) => {
            // The declared size sets the size of the buffer, and so bounds the work on a hostile body.
            let declared = zstd::zstd_safe::get_frame_content_size(data).ok()??;
            let size = usize::try_from(declared).ok().filter(|&size| size <= limit)?;
            zstd::bulk::decompress(data, size).ok().map(Bytes::from)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn compresses_only_when_worthwhile_and_unpacks_within_the_limit() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let noise: Vec<u8> = [PLAIN].into_iter().chain((0..9999).map(|_| rng.random())).collect();
        assert_eq!((compress(&noise), compress(&[PLAIN; 100])), (None, None));

        let bomb = Bytes::from(compress(&vec![PLAIN; 1 + (64 << 20)]).unwrap());
        assert!(bomb.len() < 4096 && unpack(&bomb, 1 << 20).is_none());
        let body = Bytes::from(compress(&[PLAIN; 1001]).unwrap());
        assert_eq!((unpack(&body, 1000), unpack(&body, 999)), (Some(vec![0; 1000].into()), None));
        // A second zstd frame cannot add to the size that the first one declares.
        assert_eq!(unpack(&[&body[..], &body[1..]].concat().into(), 4000), None);
        assert_eq!((unpack(&body.slice(..body.len() - 1), 1000), unpack(&Bytes::new(), 9)), (None, None));
    }
}
