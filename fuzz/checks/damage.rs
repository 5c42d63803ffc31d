//! Damages good inputs from a fixed seed, so that `cargo test` can run the fuzzer's checks.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

const WORDS: [&str; 16] = [
    "",
    "0",
    "9",
    "-",
    ".",
    "e",
    "1e999",
    "18446744073709551616",
    "null",
    "\"",
    "\\",
    "[",
    "{",
    "\n",
    " ",
    "é",
];

/// `check` asserts what it can, and returns whether the input was accepted.
pub fn run(samples: Vec<String>, cases: u32, check: fn(&[u8]) -> bool) {
    for sample in &samples {
        assert!(check(sample.as_bytes()), "{sample}");
    }
    let word = select(&WORDS[..]).prop_map(|word| word.as_bytes().to_vec());
    let insert = prop_oneof![word, any::<u8>().prop_map(|byte| vec![byte])];
    let edits = prop::collection::vec((any::<Index>(), 0..3_usize, insert), 1..4);
    let damaged = (select(samples), edits).prop_map(|(sample, edits)| {
        let mut bytes = sample.into_bytes();
        for (at, removed, insert) in edits {
            let at = at.index(bytes.len() + 1);
            bytes.splice(at..bytes.len().min(at + removed), insert);
        }
        bytes
    });
    let (rng_seed, accepted) = (RngSeed::Fixed(8), std::cell::Cell::new(0));
    let config = Config { cases, rng_seed, failure_persistence: None, ..Default::default() };
    let count = |bytes: Vec<u8>| {
        accepted.set(accepted.get() + u32::from(check(&bytes)));
        Ok(())
    };
    TestRunner::new(config).run(&damaged, count).unwrap();
    assert!((1..cases).contains(&accepted.get()), "the damage must leave some, and spoil some");
}
