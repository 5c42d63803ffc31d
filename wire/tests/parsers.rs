//! Feeds damaged and oversized messages to a channel.

#[path = "../../fuzz/checks/channel.rs"]
mod channel;
#[path = "../../fuzz/checks/damage.rs"]
mod damage;

use gpud_wire::Channel;

#[test]
fn a_damaged_message_is_refused_or_carried_whole() {
    let samples = include_str!("../../fuzz/seeds/channel.txt").lines().map(Into::into);
    damage::run(samples.collect(), 1000, channel::check);
}

#[test]
fn a_message_that_is_too_long_is_refused_and_the_next_is_read() {
    let (a, b) = Channel::pair().unwrap();
    for length in [16 << 20, 32 << 10, 1] {
        a.send(&"x".repeat(length), &[]).unwrap();
    }
    assert!(b.recv::<String>().unwrap_err().to_string().contains("longer than 16777216"));
    assert!(b.recv_short::<String>().unwrap_err().to_string().contains("longer than 32768"));
    assert_eq!(b.recv_short::<String>().unwrap().unwrap().0, "x");
}
