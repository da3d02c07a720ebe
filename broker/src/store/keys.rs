//! The layout of keys. Numbers are big-endian, so that keys sort as the numbers do. `docs/storage.md` has the table.

use postern_proto::Timestamp;

use crate::rules::Address;

pub const BODY: u8 = b'b';
pub const COUNTERS: u8 = b'c';
pub const DEFINITION: u8 = b'd';
pub const META: u8 = b'm';
pub const PAGE: u8 = b'p';
pub const RECORD: u8 = b'r';
pub const EXPIRY: u8 = b'x';

pub const LAST_ID: &[u8] = b"i";
pub const SECRET: &[u8] = b"s";

pub fn meta(name: &[u8]) -> Vec<u8> {
    [&[META], name].concat()
}

/// With `queue` 0, the key is the family's own.
pub fn of_queue(kind: u8, family: u32, queue: u32) -> Vec<u8> {
    [&[kind][..], &family.to_be_bytes(), &queue.to_be_bytes()].concat()
}

pub fn page(Address { family, queue, poison }: Address, number: u64) -> Vec<u8> {
    [&[PAGE][..], &family.to_be_bytes(), &queue.to_be_bytes(), &[poison.into()], &number.to_be_bytes()].concat()
}

pub fn pack(family: u32, pack: u64) -> Vec<u8> {
    [&[BODY][..], &family.to_be_bytes(), &pack.to_be_bytes()].concat()
}

pub fn record(family: u32, name: &[u8]) -> Vec<u8> {
    [&[RECORD][..], &family.to_be_bytes(), name].concat()
}

pub fn expiry(at: Timestamp, record_key: &[u8]) -> Vec<u8> {
    [&[EXPIRY][..], &at.0.to_be_bytes(), record_key].concat()
}

/// The big-endian number of `len` bytes at `at`.
pub fn number(key: &[u8], at: usize, len: usize) -> Option<u64> {
    Some(key.get(at..at + len)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}
