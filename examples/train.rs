//! Teaches Doodle its subject through the library, then draws it.
//!
//!     cargo run --release --example train

use std::ops::ControlFlow;
use std::path::Path;

use lorakiln::{Event, SampleConfig, TrainConfig};

fn main() -> lorakiln::Result {
    lorakiln::enable_worker_process();
    let doodle = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/doodle");
    let folder = std::env::temp_dir().join(format!("lorakiln-example-{}", std::process::id()));
    std::fs::create_dir_all(&folder).expect("a folder for the LoRA can be made");

    let mut run = TrainConfig::new(
        doodle.join("model"),
        doodle.join("subject"),
        folder.join("sks.safetensors"),
    );
    run.steps = Some(100);
    run.batch = 2;
    run.rank = 8;
    run.learning_rate = 2e-3;
    lorakiln::train(&run, |event| {
        match event {
            Event::Plan(forecast) => println!("{}", forecast.description.join("\n")),
            Event::Notice { message, .. } => println!("{message}"),
            Event::Step { step, loss, .. } if step % 50 == 0 => {
                println!("step {step}: loss {loss:.4}")
            }
            _ => {}
        }
        ControlFlow::Continue(())
    })?;

    let mut picture =
        SampleConfig::new(run.model, "a sks on a purple background", folder.join("sks.png"));
    picture.lora = Some(run.out);
    lorakiln::sample(&picture, |_| ())?;
    println!("wrote {}", picture.out.display());
    Ok(())
}
