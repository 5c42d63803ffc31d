//! Feeds damaged and generated text to the parsers of sizes and durations.

#[path = "../../fuzz/checks/damage.rs"]
mod damage;
#[path = "../../fuzz/checks/units.rs"]
mod units;

use std::time::Duration;

use gpud_proto::units::{Size, parse_duration};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn a_damaged_amount_is_refused_clearly_or_survives_being_shown() {
    let samples = include_str!("../../fuzz/seeds/units.txt").lines().map(Into::into);
    damage::run(samples.collect(), 5000, units::check);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn a_size_is_exact(quarters in 0..32768_u64, power in 0..4_usize, tail in "(|i|B|iB|b)") {
        let text = format!("{}{}{tail}", quarters as f64 / 4.0, ["K", "m", "G", "t"][power]);
        prop_assert_eq!(text.parse(), Ok(Size::Bytes(quarters << (8 + 10 * power))));
    }

    #[test]
    fn a_duration_is_the_sum_of_its_parts([d, h, m, s] in [0..999_u64, 0..99, 0..99, 0..99]) {
        let sum = Duration::from_secs(((d * 24 + h) * 60 + m) * 60 + s);
        prop_assert_eq!(parse_duration(&format!("{d}d{h}h {m} min {s}s")), Ok(sum));
    }
}
