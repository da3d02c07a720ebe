use std::collections::{BTreeMap, btree_map::Entry};

/// An ordered set of numbers that mostly come in runs, at under a byte each when they do.
#[derive(Debug, Default)]
pub struct SequenceSet(BTreeMap<u64, u64>);

impl SequenceSet {
    pub fn insert(&mut self, number: u64) {
        *self.0.entry(number / 64).or_default() |= 1 << (number % 64);
    }

    pub fn remove(&mut self, number: u64) {
        if let Entry::Occupied(mut word) = self.0.entry(number / 64) {
            *word.get_mut() &= !(1 << (number % 64));
            if *word.get() == 0 {
                word.remove();
            }
        }
    }

    pub fn first(&self) -> Option<u64> {
        self.0.first_key_value().map(|(index, word)| index * 64 + u64::from(word.trailing_zeros()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = u64> + use<> {
        std::mem::take(&mut self.0)
            .into_iter()
            .flat_map(|(index, word)| set_bits(word).map(move |bit| index * 64 + bit))
    }
}

pub fn set_bits(mut word: u64) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit.into())
    })
}
