//! Lists the keys of a TOML file, and reads their values with errors that name the line.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use gpud_proto::Fault;
use gpud_proto::units::Size;
use nix::unistd::{Group, User};
use toml::de::{DeTable, DeValue};

pub struct Entry<'a> {
    pub path: Vec<&'a str>,
    pub value: &'a DeValue<'a>,
    /// Where its key starts in `text`.
    offset: usize,
    text: &'a str,
}

/// Every key at every depth, tables included, in the order of the file.
pub fn entries<'a>(document: &'a DeTable<'a>, text: &'a str) -> Vec<Entry<'a>> {
    let (mut found, mut tables) = (Vec::new(), vec![(Vec::new(), document)]);
    while let Some((above, table)) = tables.pop() {
        for (key, value) in table {
            let path = [&above[..], &[key.get_ref().as_ref()]].concat();
            tables.extend(value.get_ref().as_table().map(|table| (path.clone(), table)));
            found.push(Entry { path, value: value.get_ref(), offset: key.span().start, text });
        }
    }
    found.sort_by_key(|entry| entry.offset);
    found
}

pub fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

impl Entry<'_> {
    /// Puts the line and the key before what is wrong.
    pub fn blame(&self, fault: Fault) -> Fault {
        let line = line_at(self.text.as_bytes(), self.offset);
        let key = crate::base::label(self.path.join("."));
        Fault::invalid(format!("line {line}: {key}: {fault}"), fault.hint)
    }

    pub fn mistyped(&self, wanted: &str, hint: &str) -> Fault {
        Fault::invalid(format!("expected {wanted}, found {}", self.value.type_str()), hint)
    }

    /// The value as text. A number is accepted too, so that its parser can say that a unit is
    /// missing.
    pub fn words(&self, wanted: &str) -> Result<String, Fault> {
        match self.value {
            DeValue::String(text) => Ok(text.trim().into()),
            DeValue::Integer(number) => Ok(number.to_string()),
            DeValue::Float(number) => Ok(number.to_string()),
            _ => Err(self.mistyped(wanted, "`gpud config sample` shows a value for each key")),
        }
    }

    pub fn switch(&self) -> Result<bool, Fault> {
        let refusal = || self.mistyped("true or false", "write true or false, without quotes");
        self.value.as_bool().ok_or_else(refusal)
    }

    pub fn size(&self) -> Result<Option<Size>, Fault> {
        unless_unlimited(&self.words("a size")?, str::parse)
    }

    pub fn count(&self) -> Result<Option<u32>, Fault> {
        let hint = "write a whole number such as 4, or \"unlimited\"";
        unless_unlimited(&self.words("a number")?, |text| {
            text.parse().map_err(|_| Fault::invalid(format!("{text:?} is not a count"), hint))
        })
    }

    pub fn group(&self) -> Result<u32, Fault> {
        let find = |name: &str| Ok(Group::from_name(name)?.map(|group| group.gid.as_raw()));
        id(&self.words("a group")?, "group", find)
    }

    pub fn directory(&self) -> Result<PathBuf, Fault> {
        let path = PathBuf::from(self.words("a directory")?);
        match path.is_absolute() {
            true => Ok(path),
            false => Err(Fault::invalid(
                format!("{path:?} is not an absolute path"),
                "start it with /; ~ and variables are not expanded",
            )),
        }
    }

    /// A port alone is on loopback. Names are not resolved: one could lead to any interface.
    pub fn address(&self) -> Result<Option<SocketAddr>, Fault> {
        let text = self.words("an address")?;
        let port = text.strip_prefix("localhost:").unwrap_or(&text).parse();
        let on_loopback = port.map(|port| SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port));
        match on_loopback.or_else(|_| text.parse()) {
            Ok(address) => Ok(Some(address)),
            Err(_) if text.eq_ignore_ascii_case("off") => Ok(None),
            Err(_) => Err(Fault::invalid(
                format!("{text:?} is not a port, or an IP address with a port"),
                "write 9847 for loopback only, \"0.0.0.0:9847\" for every interface, or \"off\"",
            )),
        }
    }
}

pub fn user(name: &str) -> Result<u32, Fault> {
    id(name, "user", |name| Ok(User::from_name(name)?.map(|user| user.uid.as_raw())))
}

fn id(name: &str, kind: &str, find: fn(&str) -> nix::Result<Option<u32>>) -> Result<u32, Fault> {
    let hint = format!("give the name or the number of a {kind}");
    match name.parse().map(Some).or_else(|_| find(name)) {
        Ok(Some(id)) => Ok(id),
        Ok(None) => Err(Fault::invalid(format!("there is no {kind} {name:?}"), hint)),
        Err(error) => Err(Fault::invalid(format!("cannot look up {name:?}: {error}"), hint)),
    }
}

fn unless_unlimited<T>(
    text: &str,
    read: impl Fn(&str) -> Result<T, Fault>,
) -> Result<Option<T>, Fault> {
    (!text.eq_ignore_ascii_case("unlimited")).then(|| read(text)).transpose()
}
