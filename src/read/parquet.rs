//! Where a Parquet file's column chunks lie. No I/O.
//!
//! The footer is a `FileMetaData` in Thrift's compact encoding. Only five of its fields matter, and the
//! crates that decode it build all the rest on the heap, with sizes taken on the file's word.

use std::ops::Range;

/// The footer's length and the magic number, which end the file.
pub const TRAILER_BYTES: u64 = 8;
const MAX_FOOTER_BYTES: u64 = 16 << 20;
/// The format's own types nest half as deep.
const MAX_DEPTH: u32 = 16;

// Field ids, from `FileMetaData` inwards.
const ROW_GROUPS: i64 = 4;
const COLUMNS: i64 = 1;
const META_DATA: i64 = 3;
const TOTAL_COMPRESSED_SIZE: i64 = 7;
const DATA_PAGE_OFFSET: i64 = 9;
const DICTIONARY_PAGE_OFFSET: i64 = 11;

// Thrift's types.
const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const STRUCT: u8 = 12;

/// Where the footer is, in a file of `size` bytes that ends with `trailer`.
pub fn footer_range(size: u64, trailer: &[u8]) -> Option<Range<u64>> {
    let length = u64::from(u32::from_le_bytes(trailer.strip_suffix(b"PAR1")?.try_into().ok()?));
    let end = size.checked_sub(TRAILER_BYTES)?;
    (1..=MAX_FOOTER_BYTES).contains(&length).then_some(end.checked_sub(length)?..end)
}

/// In the footer's order, and not checked against the file's size. `None` for a footer that is not understood.
pub fn column_chunks(footer: &[u8]) -> Option<Vec<Range<u64>>> {
    let mut chunks = Vec::new();
    Thrift(footer).each_in(ROW_GROUPS, |group| {
        group.each_in(COLUMNS, |column| {
            column.fields(|value, id, kind| match (id, kind) {
                (META_DATA, STRUCT) => chunk_of(value).map(|chunk| chunks.push(chunk)),
                _ => value.skip(kind, 0),
            })
        })
    })?;
    Some(chunks)
}

fn chunk_of(metadata: &mut Thrift) -> Option<Range<u64>> {
    let (mut size, mut data, mut dictionary) = (0, 0, 0);
    metadata.fields(|value, id, kind| {
        let field = match (id, kind) {
            (TOTAL_COMPRESSED_SIZE, I64) => &mut size,
            (DATA_PAGE_OFFSET, I64) => &mut data,
            (DICTIONARY_PAGE_OFFSET, I64) => &mut dictionary,
            _ => return value.skip(kind, 0),
        };
        *field = u64::try_from(value.integer()?).ok()?;
        Some(())
    })?;
    // Some writers give 0 for "no dictionary".
    let start = if (1..data).contains(&dictionary) { dictionary } else { data };
    Some(start..start + size)
}

/// What is left to read. Every value takes at least a byte of it, or a field's head does, so no count can
/// keep a loop going.
struct Thrift<'a>(&'a [u8]);

impl Thrift<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn pass(&mut self, bytes: u64) -> Option<()> {
        self.0.split_off(..usize::try_from(bytes).ok()?).map(drop)
    }

    fn varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    fn integer(&mut self) -> Option<i64> {
        self.varint().map(|zigzag| (zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }

    /// Reads a struct. `field` gets each one's id and type, and must read its value.
    fn fields(&mut self, mut field: impl FnMut(&mut Self, i64, u8) -> Option<()>) -> Option<()> {
        let mut id: i64 = 0;
        while let head @ 1.. = self.byte()? {
            id = if head >> 4 == 0 { self.integer()? } else { id.checked_add((head >> 4).into())? };
            // A boolean field's value is its type.
            if !matches!(head & 15, TRUE | FALSE) {
                field(self, id, head & 15)?;
            }
        }
        Some(())
    }

    /// Reads a list. `element` gets each one's type, and must read it.
    fn elements(&mut self, mut element: impl FnMut(&mut Self, u8) -> Option<()>) -> Option<()> {
        let head = self.byte()?;
        let count = if head >> 4 == 15 { self.varint()? } else { (head >> 4).into() };
        (0..count).try_for_each(|_| element(self, head & 15))
    }

    /// Reads a struct, and has `member` read each struct of its list `wanted`.
    fn each_in(&mut self, wanted: i64, mut member: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.fields(|value, id, kind| match kind {
            LIST if id == wanted => value.elements(|it, kind| (kind == STRUCT).then(|| member(it))?),
            _ => value.skip(kind, 0),
        })
    }

    fn skip(&mut self, kind: u8, depth: u32) -> Option<()> {
        match kind {
            TRUE | FALSE | BYTE => self.pass(1),
            I16..=I64 => self.varint().map(drop),
            DOUBLE => self.pass(8),
            BINARY => self.varint().and_then(|length| self.pass(length)),
            LIST if depth < MAX_DEPTH => self.elements(|it, kind| it.skip(kind, depth + 1)),
            STRUCT if depth < MAX_DEPTH => self.fields(|it, _, kind| it.skip(kind, depth + 1)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// pyarrow wrote this: two row groups of two columns, of which the second has a dictionary.
    const FOOTER: &[u8] = include_bytes!("../../fuzz/seeds/parquet/footer");

    #[test]
    fn chunks_are_where_their_writer_says() {
        assert_eq!(column_chunks(FOOTER).unwrap(), [4..852, 852..933, 933..1806, 1806..1887]);
    }

    #[test]
    fn a_cut_or_endless_footer_is_not_understood() {
        assert!((0..FOOTER.len()).all(|length| column_chunks(&FOOTER[..length]).is_none()));
        assert_eq!(column_chunks(&[0x1c; 100_000]), None);
        assert_eq!(column_chunks(b"\x19\xf1\xff\xff\xff\xff\xff\xff\xff\xff\x7f\x01\x00"), None);
    }

    #[test]
    fn the_trailer_must_name_a_footer_within_the_file() {
        assert_eq!(footer_range(100, b"\x10\0\0\0PAR1"), Some(76..92));
        for trailer in [b"\x10\0\0\0PARE", b"\x5d\0\0\0PAR1", b"\0\0\0\0PAR1"] {
            assert_eq!(footer_range(100, trailer), None);
        }
        assert_eq!(footer_range(1 << 40, b"\xff\xff\xff\xffPAR1"), None);
    }
}
