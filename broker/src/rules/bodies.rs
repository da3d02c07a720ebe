//! A family's bodies: which are still needed, and how they are grouped into packs.
//!
//! Bodies are numbered in order of arrival. Those of one commit are stored together in a few packs, each named by its
//! first number, which costs far less than a key for each. However many queues hold a message, its body is stored once.

use std::collections::BTreeMap;

use postern_proto::{Span, Timestamp};

use super::{entry::Entry, page::PAGE_LEN, sequence_set::SequenceSet};
use crate::message::Encoded;

/// What reading one message may cost; a larger message has a pack to itself.
const PACK_BYTES: usize = 96 << 10;
/// A mostly empty pack is rewritten if it lasts this long. One that is merely being drained does not.
const TRIM_AFTER: Span = Span::secs(3);
const TRIMS_PER_COMMIT: usize = 256;

/// The state of 64 consecutive bodies. No pack crosses from one group into the next.
#[derive(Debug)]
struct Group {
    holders: [u32; PAGE_LEN as usize],
    live: u64,
    pack_starts: u64,
}

#[derive(Debug, Default)]
pub struct Bodies {
    pub last: u64,
    groups: BTreeMap<u64, Box<Group>>,
    /// Not yet stored.
    new_packs: Vec<(u64, Vec<Encoded>)>,
    open_pack_bytes: usize,
    emptied: SequenceSet,
    sparse: SequenceSet,
    /// Those that were sparse at the last look, and when it is their turn.
    ripening: SequenceSet,
    pub trim_at: Option<Timestamp>,
    pub freed_bytes: u64,
}

/// What a commit must do to a family's packs.
pub struct PackChanges {
    pub new: Vec<(u64, Vec<Encoded>)>,
    pub dead: Vec<u64>,
    /// Each with the slots to keep.
    pub trims: Vec<(u64, u64)>,
}

impl Bodies {
    /// Numbers a body and returns its slot. It is kept for as long as an entry holds it.
    pub fn add(&mut self, message: Encoded) -> (u64, u8) {
        self.last += 1;
        let (body, size) = (self.last, message.size());
        let fits = !body.is_multiple_of(PAGE_LEN) && self.open_pack_bytes + size <= PACK_BYTES;
        match self.new_packs.last_mut().filter(|(first, messages)| fits && first + messages.len() as u64 == body) {
            Some((first, messages)) => {
                messages.push(message);
                self.open_pack_bytes += size;
                (body, (body - *first) as u8)
            }
            None => {
                self.new_packs.push((body, vec![message]));
                self.open_pack_bytes = size;
                (body, 0)
            }
        }
    }

    /// Numbers a body that no queue wants.
    pub fn skip(&mut self) -> u64 {
        self.last += 1;
        self.last
    }

    pub fn hold(&mut self, entry: &Entry) {
        let (body, offset) = (entry.body.get(), entry.body.get() % PAGE_LEN);
        let new_group = || Box::new(Group { holders: [0; _], live: 0, pack_starts: 0 });
        let group = self.groups.entry(body / PAGE_LEN).or_insert_with(new_group);
        group.holders[offset as usize] += 1;
        group.live |= 1 << offset;
        group.pack_starts |= 1 << (offset - u64::from(entry.slot));
    }

    pub fn release(&mut self, entry: &Entry, now: Timestamp) {
        let (body, offset) = (entry.body.get(), entry.body.get() % PAGE_LEN);
        let Some(group) = self.groups.get_mut(&(body / PAGE_LEN)) else { return };
        group.holders[offset as usize] -= 1;
        if group.holders[offset as usize] > 0 {
            return;
        }
        self.freed_bytes += u64::from(entry.size);
        group.live &= !(1 << offset);
        let pack = body - u64::from(entry.slot);
        let (live, slots) = group.pack(pack, self.last);
        if group.live == 0 {
            self.groups.remove(&(body / PAGE_LEN));
        }
        if live == 0 {
            self.emptied.insert(pack);
            self.sparse.remove(pack);
            self.ripening.remove(pack);
        } else if live.count_ones() * 4 <= slots {
            self.sparse.insert(pack);
            self.trim_at.get_or_insert(now + TRIM_AFTER);
        }
    }

    fn live_slots(&self, pack: u64) -> u64 {
        self.groups.get(&(pack / PAGE_LEN)).map_or(0, |group| group.pack(pack, self.last).0)
    }

    pub fn take_changes(&mut self, now: Timestamp) -> PackChanges {
        let mut new = std::mem::take(&mut self.new_packs);
        new.retain(|(pack, _)| self.live_slots(*pack) != 0);
        // A pack that was still open when it emptied may have been added to since.
        let dead = self.emptied.drain().filter(|&pack| self.live_slots(pack) == 0).collect();
        let mut trims = Vec::new();
        if self.trim_at.is_some_and(|at| at <= now) {
            while let Some(pack) = self.ripening.first().filter(|_| trims.len() < TRIMS_PER_COMMIT) {
                self.ripening.remove(pack);
                trims.push((pack, self.live_slots(pack)));
            }
            if self.ripening.is_empty() {
                self.ripening = std::mem::take(&mut self.sparse);
                self.trim_at = (!self.ripening.is_empty()).then(|| now + TRIM_AFTER);
            }
        }
        PackChanges { new, dead, trims }
    }
}

impl Group {
    /// A pack's live slots, and how many it has at most.
    fn pack(&self, pack: u64, last_body: u64) -> (u64, u32) {
        let offset = pack % PAGE_LEN;
        if self.pack_starts >> offset & 1 == 0 {
            return (0, 0);
        }
        let to_next_start = u64::from((self.pack_starts >> offset >> 1).trailing_zeros()) + 1;
        let slots = to_next_start.min(PAGE_LEN - offset).min(last_body.saturating_sub(pack) + 1);
        (self.live >> offset & u64::MAX >> (64 - slots), slots as u32)
    }
}
