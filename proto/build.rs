//! Generates the Rust types from the schema, with serde support.

/// Enum fields, which prost stores as integers, and the module that writes each as a word in JSON.
const ENUM_FIELDS: &[(&str, &str)] = &[
    ("OpenSessionRequest.tie", "tie"),
    ("Learner.state", "state"),
    ("End.cause", "cause"),
    ("Receipt.outcome", "outcome"),
    ("DeviceReceipt.outcome", "outcome"),
    ("Event.kind", "event_kind"),
    ("Optimizer.kind", "optimizer_kind"),
    ("Model.precision", "precision"),
    ("Recipe.schedule", "schedule"),
    ("PredictRequest.format", "format"),
    ("ExportRequest.format", "format"),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=gpud");
    let mut builder = tonic_prost_build::configure().btree_map(".").message_attribute(
        ".",
        "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]",
    );
    for (field, module) in ENUM_FIELDS {
        let attribute = format!("#[serde(with = \"crate::words::{module}\")]");
        builder = builder.field_attribute(format!(".gpud.v1.{field}"), attribute);
    }
    let descriptors = protox::compile(["gpud/v1/gpud.proto"], ["."])?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), prost::Message::encode_to_vec(&descriptors))?;
    builder.compile_fds(descriptors)?;
    Ok(())
}
