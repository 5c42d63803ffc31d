//! Helpers that drive a ledger on an imaginary machine of 16 GiB GPUs.

mod demands;
mod fairness;
mod limits;
mod machines;
mod properties;
mod replacements;
mod rules;

use std::time::Duration;

use gpud_proto::units::Size;
use gpud_proto::v1::State as Seen;

use super::*;

const GIB: u64 = 1 << 30;
const CAPACITY: u64 = 16 * GIB;

struct World {
    ledger: Ledger,
    measured: Measurement,
}

fn gpu(id: &str) -> pb::Assignment {
    pb::Assignment { id: id.into(), name: id.into(), limit_bytes: None }
}

fn with_free(free: u64) -> Space {
    Space { capacity: CAPACITY, free, ..Space::default() }
}

fn open(uid: u32) -> Event {
    Event::OpenSession(pb::Session { id: format!("s{uid}"), uid, ..Default::default() })
}

fn create(id: &str, uid: u32, name: Option<&str>, terms: Terms) -> Event {
    let (id, session, name) = (id.into(), format!("s{uid}"), name.map(Into::into));
    Event::Create { learner: pb::Learner { id, session, name, uid, ..Default::default() }, terms }
}

fn started(id: &str) -> Event {
    Event::Started { id: id.into(), pid: 1, cold_reason: None }
}

fn destroy(id: &str) -> Event {
    Event::End { id: id.into(), end: pb::End::new(Cause::Destroyed, "") }
}

fn reclaimed(id: &str, outcome: pb::Outcome) -> Event {
    let line = pb::DeviceReceipt {
        id: "a".into(),
        outcome: outcome.into(),
        residual_bytes: Some(GIB),
        ..Default::default()
    };
    let receipt = pb::Receipt { outcome: line.outcome, devices: vec![line], ..Default::default() };
    Event::Reclaimed { id: id.into(), receipt }
}

impl World {
    fn new(gpus: &[&str], policy: Policy) -> Self {
        let space = with_free(CAPACITY);
        let devices = gpus.iter().map(|&id| (id.into(), space)).collect();
        let mut world = Self {
            ledger: Ledger::default(),
            measured: Measurement { devices, ..Default::default() },
        };
        for event in [Event::Configure(Arc::new(policy)), open(0), open(1), open(2)] {
            world.apply(event);
        }
        world.measure();
        world
    }

    fn apply(&mut self, event: Event) -> Vec<Effect> {
        self.ledger.apply(event).unwrap()
    }

    fn measure(&mut self) -> Vec<Effect> {
        self.apply(Event::Measured(self.measured.clone()))
    }

    /// Any `count` GPUs, with a reservation unless `gib` is 0.
    fn terms(&self, count: usize, gib: u64) -> Terms {
        let want = Want::Best(count, self.measured.devices.keys().map(|id| gpu(id)).collect());
        let memory = (gib > 0).then_some(Size::Bytes(gib * GIB));
        Terms { want, memory, can_park: true, user: "user".into(), ..Default::default() }
    }

    /// Asks for a learner, which starts if it is admitted.
    fn ask(&mut self, id: &str, uid: u32, count: usize, gib: u64) {
        self.apply(create(id, uid, None, self.terms(count, gib)));
        self.apply(started(id));
    }

    fn finish(&mut self, id: &str) {
        self.apply(destroy(id));
        self.apply(reclaimed(id, pb::Outcome::Verified));
    }

    fn uses(&mut self, id: &str, device: &str, gib: u64) {
        self.measured.used.insert((id.into(), device.into()), gib * GIB);
        self.set_free(device, self.measured.devices[device].free / GIB - gib);
    }

    fn set_free(&mut self, device: &str, gib: u64) {
        self.measured.devices.insert(device.into(), with_free(gib * GIB));
        self.measure();
    }

    fn idles(&mut self, id: &str, seconds: u64) {
        self.measured.idle.insert(id.into(), Duration::from_secs(seconds));
    }

    fn get(&self, id: &str) -> pb::Learner {
        self.ledger.find(id, 0).unwrap()
    }

    fn state(&self, id: &str) -> Seen {
        self.get(id).state()
    }
}
