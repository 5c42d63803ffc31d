//! Writes enum values as words for people and JSON: `OUTCOME_NOT_FREED` is "not freed".

macro_rules! words {
    ($module:ident, $name:ident, $prefix:literal) => {
        impl std::fmt::Display for crate::v1::$name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.as_str_name()[$prefix.len()..].to_lowercase().replace('_', " "))
            }
        }

        pub mod $module {
            use serde::{Deserialize, Deserializer, Serializer, de::Error};

            use crate::v1::$name;

            pub fn serialize<S: Serializer>(value: &i32, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(&$name::try_from(*value).unwrap_or_default())
            }

            pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<i32, D::Error> {
                let word = String::deserialize(input)?;
                let name = format!("{}{}", $prefix, word.to_uppercase().replace(' ', "_"));
                let value = $name::from_str_name(&name).map(i32::from);
                value.ok_or_else(|| D::Error::custom(format!("unknown value {word:?}")))
            }
        }
    };
}

words!(tie, Tie, "TIE_");
words!(state, State, "STATE_");
words!(cause, Cause, "CAUSE_");
words!(outcome, Outcome, "OUTCOME_");
words!(event_kind, EventKind, "EVENT_KIND_");
words!(optimizer_kind, OptimizerKind, "OPTIMIZER_KIND_");
words!(precision, Precision, "PRECISION_");
words!(schedule, Schedule, "SCHEDULE_");
words!(format, Format, "FORMAT_");
words!(reason, Reason, "REASON_");
