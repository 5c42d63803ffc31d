//! Trains a model for five more epochs each time that it is run, by way of a checkpoint.
//!
//! ```text
//! python examples/digits/make_data.py /tmp/digits
//! cargo run -p gpud-client --example train_more -- examples/digits/model.py /tmp/digits/train.npz run.gpud
//! ```

use std::path::Path;
use std::process::ExitCode;

use gpud_client::{Client, Fault, Length, Plan, Target, v1};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, data, checkpoint] = &arguments[..] else {
        eprintln!("usage: train_more MODEL.py DATA.npz CHECKPOINT");
        return ExitCode::from(2);
    };
    match train_more(model, data, Path::new(checkpoint)).await.map_err(Fault::from) {
        Ok(loss) => println!("loss {loss}"),
        Err(Fault { message, hint, .. }) => {
            eprintln!("error: {message}\nhint: {hint}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

async fn train_more(model: &str, data: &str, checkpoint: &Path) -> gpud_client::Result<f64> {
    let client = Client::connect(&Target::from_env()?).await?;
    let session = client.session("train_more").await?;
    let learner = if checkpoint.exists() {
        session.restore("model", checkpoint).await?
    } else {
        let model = v1::Model { seed: Some(0), ..session.put_file(model).await?.model("build") };
        session.create("model", model).await?
    };
    let data = session.put_file(data).await?.data();
    learner.train(Plan::new(data.clone(), Length::Epochs(5))).await?.finish().await?;
    learner.checkpoint_to(checkpoint).await?;
    let loss = learner.evaluate(data).await?.loss;
    session.close().await?;
    Ok(loss)
}
