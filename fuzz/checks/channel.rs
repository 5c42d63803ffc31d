//! Checks that any bytes on a channel, as a datagram or in a memfd, are refused or carried whole.

use std::fs::File;
use std::io::{IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use gpud_wire::Channel;
use gpud_wire::messages::*;
use rustix::fs::MemfdFlags;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, to_value};

/// Returns whether they are a message of any kind.
pub fn check(bytes: &[u8]) -> bool {
    let checks = [
        read_as::<ToKeeper>,
        read_as::<FromKeeper>,
        read_as::<FromWorkerToKeeper>,
        read_as::<FromKeeperToWorker>,
        read_as::<ToWorker>,
        read_as::<FromWorker>,
        read_as::<FromJob>,
        read_as::<DescriptorRequest>,
    ];
    let (ours, theirs) = Channel::pair().unwrap();
    let mut spill = File::from(rustix::fs::memfd_create("", MemfdFlags::CLOEXEC).unwrap());
    spill.write_all(bytes).unwrap();
    checks.map(|check| check(bytes, &spill, &ours, &theirs)).contains(&true)
}

fn read_as<T: Serialize + DeserializeOwned>(
    bytes: &[u8],
    spill: &File,
    sender: &Channel,
    reader: &Channel,
) -> bool {
    let value = |message: &T| to_value(message).unwrap();
    let (mut space, fds) = ([MaybeUninit::uninit(); 64], [spill.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
    net::sendmsg(sender, &[IoSlice::new(b"*")], &mut control, SendFlags::empty()).unwrap();
    let message = reader.recv::<T>().ok().map(|received| received.unwrap().0);

    if bytes.len() <= 32 << 10 {
        net::send(sender, bytes, SendFlags::empty()).unwrap();
        let inline = reader.recv::<T>().ok().flatten();
        assert_eq!(inline.map(|(each, _)| value(&each)), message.as_ref().map(value));
    }
    // The channel is still in step, and what it accepted it can carry.
    sender.send(&message, &fds).unwrap();
    let (again, fds) = reader.recv::<Option<T>>().unwrap().unwrap();
    assert_eq!(fds.len(), 1);
    let again: Option<Value> = again.as_ref().map(value);
    assert_eq!(again, message.as_ref().map(value));
    message.is_some()
}
