//! Nodes that are exactly alike. Only the first of them needs to be costed, and most of an empty or a uniform
//! cluster is such copies.

use std::collections::BTreeSet;

/// What [`IdenticalNodes`] knows a node by. Two different nodes share one about once in 2⁶⁴, which costs a worse choice.
pub type Fingerprint = u64;

#[derive(Debug, Clone, Default)]
pub struct IdenticalNodes {
    families: BTreeSet<(Fingerprint, usize)>,
    /// By node.
    fingerprints: Vec<Fingerprint>,
}

impl IdenticalNodes {
    /// Calls `note` with the node, and with any other whose standing changes, and with whether each is now a copy.
    pub fn set(&mut self, node: usize, fingerprint: Fingerprint, mut note: impl FnMut(usize, bool)) {
        self.fingerprints.resize(self.fingerprints.len().max(node + 1), 0);
        let old = std::mem::replace(&mut self.fingerprints[node], fingerprint);
        if self.families.remove(&(old, node))
            && let Some(new_first) = self.first_of(old).filter(|first| *first > node)
        {
            note(new_first, false);
        }
        let first = self.first_of(fingerprint);
        if let Some(old_first) = first.filter(|first| *first > node) {
            note(old_first, true);
        }
        self.families.insert((fingerprint, node));
        note(node, first.is_some_and(|first| first < node));
    }

    fn first_of(&self, fingerprint: Fingerprint) -> Option<usize> {
        self.families
            .range((fingerprint, 0)..)
            .next()
            .filter(|(found, _)| *found == fingerprint)
            .map(|(_, node)| *node)
    }

    pub fn copies_of(&self, node: usize) -> impl Iterator<Item = usize> {
        let family =
            self.fingerprints.get(node).map(|fingerprint| (*fingerprint, node)..=(*fingerprint, usize::MAX));
        family.into_iter().flat_map(|family| self.families.range(family)).map(|(_, copy)| *copy).skip(1)
    }
}
