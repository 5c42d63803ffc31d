//! Cross-validates a model, with a new learner for each fold and every file uploaded once.
//!
//! ```text
//! python examples/digits/make_data.py /tmp/digits
//! cargo run -p gpud-client --example cross_validate -- examples/digits/model.py /tmp/digits/fold*.npz
//! ```
//!
//! Each fold's file has the arrays `x`, `y`, `x_valid` and `y_valid`. The `gpud` on `PATH` is
//! started if no daemon is running.

use std::process::ExitCode;

use gpud_client::{Client, Fault, Length, Plan, Target, v1};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, folds @ ..] = &arguments[..] else { return usage() };
    if folds.is_empty() {
        return usage();
    }
    match cross_validate(model, folds).await.map_err(Fault::from) {
        Ok(accuracy) => println!("mean accuracy {accuracy:.4}"),
        Err(Fault { message, hint, .. }) => {
            eprintln!("error: {message}\nhint: {hint}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn usage() -> ExitCode {
    eprintln!("usage: cross_validate MODEL.py FOLD.npz...");
    ExitCode::from(2)
}

async fn cross_validate(model: &str, folds: &[String]) -> gpud_client::Result<f64> {
    let client = Client::connect(&Target::from_env()?).await?;
    let session = client.session("cross_validate").await?;
    let model = v1::Model {
        optimizer: Some(v1::Optimizer { lr: Some(0.01), ..Default::default() }),
        seed: Some(0),
        ..session.put_file(model).await?.model("build")
    };
    let mut sum = 0.0;
    for (number, path) in folds.iter().enumerate() {
        let fold = session.put_file(path).await?;
        let learner = session.create(&format!("fold {number}"), model.clone()).await?;
        learner.train(Plan::new(fold.data(), Length::Epochs(15))).await?.finish().await?;
        let held_out =
            v1::Data { inputs: "x_valid".into(), targets: "y_valid".into(), ..fold.data() };
        let accuracy = learner.evaluate(held_out).await?.accuracy();
        let receipt = learner.destroy().await?;
        let freed = receipt.freed_bytes.map_or("?".into(), |bytes| (bytes >> 20).to_string());
        println!("fold {number}: accuracy {accuracy:.4}, freed {freed} MiB, {}", receipt.outcome());
        sum += accuracy;
    }
    session.close().await?;
    Ok(sum / folds.len() as f64)
}
