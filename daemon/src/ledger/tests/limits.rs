//! Tests of the limits on counts, which take too long to reach with real processes.

use super::super::capacity::{MOST_HANDLES, MOST_LEARNERS, MOST_QUEUED, MOST_SESSIONS};
use super::*;

impl World {
    fn refuses(&mut self, event: Event, message: &str) {
        let count = |l: &Ledger| [l.live.len(), l.queue.len(), l.handles.len(), l.sessions.len()];
        let before = count(&self.ledger);
        let fault = self.ledger.apply(event).map(drop).unwrap_err();
        assert_eq!((fault.code(), fault.message.as_str()), (Code::ResourceExhausted, message));
        assert!(!fault.hint.is_empty());
        assert_eq!(count(&self.ledger), before);
    }

    /// Copies a learner. Admitting each would take quadratic time.
    fn multiply(&mut self, id: &str, copies: usize) {
        for number in 0..copies {
            let mut copy = self.ledger.live[id].clone();
            (copy.info.id, copy.info.name) = (format!("{id}{number}"), None);
            if self.ledger.queue.first().is_some_and(|first| first == id) {
                self.ledger.queue.push(copy.info.id.clone());
            }
            self.ledger.live.insert(copy.info.id.clone(), copy);
        }
    }
}

#[test]
fn a_user_has_2048_learners_at_most_whatever_the_quota() {
    let quota = crate::config::policy::Quota { learners: Some(5000), ..Default::default() };
    let mut world = World::new(&["a"], Policy { quota, ..Default::default() });
    let terms = world.terms(1, 0);
    let ask = |id, uid, name| create(id, uid, name, terms.clone());
    world.ask("first", 1, 1, 0);
    world.multiply("first", MOST_LEARNERS - 2);
    world.apply(ask("last", 1, Some("name")));
    world.refuses(ask("over", 1, None), "your quota of learners is 2048, and it is used up");

    world.apply(ask("another user's", 2, None));
    world.apply(ask("a replacement", 1, Some("name")));
    world.finish("first");
    world.apply(ask("over", 1, None));
}

#[test]
fn a_user_has_1024_requests_in_the_queue_at_most() {
    let mut world = World::new(&["a"], Policy::default());
    let terms = world.terms(1, 16);
    let ask = |id, uid| create(id, uid, None, terms.clone());
    world.ask("holder", 0, 1, 16);
    world.apply(ask("first", 1));
    world.multiply("first", MOST_QUEUED - 2);
    world.apply(ask("last", 1));
    assert_eq!(world.state("last"), Seen::Queued);
    world.refuses(ask("over", 1), "you have 1024 requests in the queue, which is the most");

    world.apply(ask("another user's", 2));
    world.finish("first");
    world.apply(ask("over", 1));
}

#[test]
fn a_user_has_16384_handles_at_most() {
    let mut world = World::new(&[], Policy::default());
    let store = |number: usize, uid| {
        let (id, session) = (format!("h{number}"), format!("s{uid}"));
        Event::StoreHandle(pb::Handle { id, session, uid, ..Default::default() })
    };
    (0..MOST_HANDLES).for_each(|number| drop(world.apply(store(number, 1))));
    world.refuses(store(MOST_HANDLES, 1), "you have 16384 handles, which is the most");

    world.apply(store(MOST_HANDLES + 1, 2));
    world.apply(Event::ReleaseHandle("h0".into()));
    world.apply(store(MOST_HANDLES, 1));
}

#[test]
fn a_user_has_1024_sessions_at_most_and_a_kept_one() {
    let mut world = World::new(&[], Policy::default());
    let open = |number: usize, uid, kept| {
        let id = format!("t{number}");
        Event::OpenSession(pb::Session { id, uid, kept, ..Default::default() })
    };
    (0..MOST_SESSIONS).for_each(|number| drop(world.apply(open(number, 7, false))));
    world.refuses(open(MOST_SESSIONS, 7, false), "you have 1024 sessions, which is the most");

    world.apply(open(MOST_SESSIONS + 1, 7, true));
    world.apply(open(MOST_SESSIONS + 2, 8, false));
    world.apply(Event::EndSession("t0".into()));
    world.apply(open(MOST_SESSIONS, 7, false));
}

#[test]
fn only_the_last_512_ended_learners_are_remembered() {
    let mut world = World::new(&["a"], Policy::default());
    for id in (0..=ENDED_KEPT).map(|number| number.to_string()) {
        world.ask(&id, 1, 1, 0);
        world.finish(&id);
    }
    assert_eq!(world.ledger.ended[&1].len(), 512);
    assert!(world.ledger.find("0", 1).is_err());
    assert_eq!(world.state("1"), Seen::Ended);
}
