//! Pieces of a worker's output, each with its place in all that the learner has written.
//!
//! Snapshots hold them in this encoding, so it must stay readable.

use crate::messages::stream;

/// Some bytes that went to one stream.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    /// How many bytes came before it.
    pub at: u64,
    /// [`stream::STDOUT`] or [`stream::STDERR`].
    pub stream: u8,
    /// The output.
    pub bytes: Vec<u8>,
}

impl Piece {
    /// The place of the next piece.
    pub fn end(&self) -> u64 {
        self.at.saturating_add(self.bytes.len() as u64)
    }

    /// The part of it that is at `from` or later.
    pub fn since(&self, from: u64) -> Self {
        let skipped = from.saturating_sub(self.at).min(self.bytes.len() as u64);
        let bytes = self.bytes[skipped as usize..].into();
        Self { at: self.at.saturating_add(skipped), stream: self.stream, bytes }
    }

    /// Its stream, its place, its length and its bytes.
    pub fn encode(&self) -> Vec<u8> {
        let length = (self.bytes.len() as u32).to_le_bytes();
        [&[self.stream | stream::PLACED][..], &self.at.to_le_bytes(), &length, &self.bytes].concat()
    }

    /// The pieces in `data`, as far as they are whole.
    pub fn decode(mut data: &[u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (&kind, rest) = data.split_first()?;
            let (at, rest) = rest.split_first_chunk()?;
            let (length, rest) = rest.split_first_chunk()?;
            let (bytes, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            data = rest;
            let stream = kind & !stream::PLACED;
            Some(Self { at: u64::from_le_bytes(*at), stream, bytes: bytes.into() })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_read_back_as_far_as_they_are_whole() {
        let first = Piece { at: 7, stream: stream::STDOUT, bytes: b"one".into() };
        let second = Piece { at: 10, stream: stream::STDERR, bytes: b"two".into() };
        let data = [first.encode(), second.encode()].concat();
        assert_eq!(Piece::decode(&data).collect::<Vec<_>>(), [first.clone(), second]);
        assert_eq!(Piece::decode(&data[..data.len() - 1]).collect::<Vec<_>>(), [first]);
    }

    #[test]
    fn a_piece_is_cut_at_any_place() {
        let piece = Piece { at: 7, stream: stream::STDOUT, bytes: b"one".into() };
        let cut = |from| (piece.since(from).at, piece.since(from).bytes.len());
        assert_eq!([0, 8, 99].map(cut), [(7, 3), (8, 2), (10, 0)]);
    }
}
