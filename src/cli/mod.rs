//! The command line: it parses, calls the library, and prints.

mod args;
mod caption;
mod data;
mod depth;
mod flags;
mod folder;
mod hardware;
mod inspection;
mod kind;
mod lora;
mod plan;
mod presets;
mod question;
mod ranks;
mod run;
mod sample;
mod score;
mod serve;
mod singan;
mod terminal;
mod timing;
mod training;

use std::ffi::OsString;
use std::process::{self, ExitCode};

use clap::{CommandFactory, Parser};
use serde_json::json;

use self::args::{Arguments, Benchmark, Command};
use self::terminal::{Terminal, print_error};
use self::training::{INTERRUPTED, stop, train};
use crate::commands::data::Showing;
use crate::commands::{Replay, bench, demo, devices, doctor, inspect, kernels, replay};
use crate::commands::{download, save};
use crate::config::foreign::Flags;
use crate::config::given;
use crate::error::{Error, ErrorKind, Result, from_panic};
use crate::hardware::Hardware;
use crate::run::team;
use crate::{device, system};

/// Runs the `lorakiln` command with this process's arguments.
pub fn run_command_line() -> ExitCode {
    let (arguments, flags) = parse(std::env::args_os().collect());
    let arguments = match arguments.command {
        Command::Train(_) | Command::Plan { .. } | Command::Data { .. } => arguments,
        // No other command takes kohya's flags, and clap says so.
        _ => parse_or_exit(std::env::args_os().collect()),
    };

    if arguments.command.may_use_a_gpu() {
        let hardware = arguments.hardware.over(Hardware::default());
        let toolkit = device::toolkit_environment(hardware.device);
        if !toolkit.is_empty() {
            system::adopt_environment(&toolkit);
        }
    }

    // A lost device panics on one of wgpu's threads, and would leave this one waiting for ever.
    std::panic::set_hook(Box::new(|panic| {
        print_error(&from_panic(panic.payload()));
        process::exit(1)
    }));
    // Without the handler Ctrl-C still ends the program, only without saving.
    ctrlc::set_handler(stop).ok();
    system::on_console_closing(stop);

    let terminal = Terminal::new(arguments.json);
    terminal::print_failures_as_events(arguments.json && arguments.command.prints_events());
    let result = run(arguments, flags, &terminal);
    terminal.clear_progress();
    let status = result.map_or_else(|error| fail(&error, &terminal), |()| 0);
    ranks::close(status);
    status.into()
}

/// Prints the error, and gives the exit status.
fn fail(error: &Error, terminal: &Terminal) -> u8 {
    terminal.fail(error);
    match error.kind() {
        ErrorKind::BadInput => 2,
        ErrorKind::Interrupted => INTERRUPTED,
        _ => 1,
    }
}

/// Parts a command line into lorakiln's arguments and kohya's flags.
fn parse(mut words: Vec<OsString>) -> (Arguments, Flags) {
    let mut flags = Flags::extract(&mut words);
    // In `data --resume photos`, the folder is not the flag's value.
    let lacks_word = Arguments::try_parse_from(&words)
        .is_err_and(|error| error.kind() == clap::error::ErrorKind::MissingRequiredArgument);
    if lacks_word {
        words.extend(flags.give_back_resume_value());
    }
    (parse_or_exit(words), flags)
}

fn parse_or_exit(words: Vec<OsString>) -> Arguments {
    let error = match Arguments::try_parse_from(&words) {
        Ok(arguments) => return arguments,
        Err(error) => error,
    };
    let has = |word: &str| words.iter().any(|given| given == word);
    if error.use_stderr() && has("--json") && (has("train") || has("plan")) {
        let text = error.to_string();
        let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        terminal::print_failures_as_events(true);
        terminal::print_failure_event(&Error::input(cause, "see --help"));
    }
    // clap quotes a word as it is, so it gets each as it is to be shown.
    let escaped = words.iter().map(|word| terminal::escape(&word.to_string_lossy()));
    let is_plain =
        escaped.clone().zip(&words).all(|(escaped, word)| escaped == word.to_string_lossy());
    Arguments::try_parse_from(escaped).err().filter(|_| !is_plain).unwrap_or(error).exit()
}

fn run(mut arguments: Arguments, flags: Flags, terminal: &Terminal) -> Result {
    let report = &|event| terminal.show(&event);
    if arguments.command.takes_one_device() {
        arguments.hardware.keep_to_one(report)?;
    }
    let hardware = arguments.hardware.over(Hardware::default());
    let with_hardware = |config| arguments.hardware.apply(config);

    match arguments.command {
        Command::Demo { out } => {
            let config = demo::prepare(&out, &hardware)?;
            let outcome = train(&config, None, terminal)?;
            demo::compare(&config, outcome.device, report)?;
        }
        Command::Train(run) => {
            let config =
                with_hardware(given::hashing(settings_words(), || run.config(flags, report))?);
            let lead = |ranks: Option<&_>| train(&config, ranks, terminal).map(drop);
            ranks::together(&config, true, report, lead, |ranks| team::follow(&config, ranks))?;
        }
        Command::Data { source, export, vet, score_model, model, folder } => {
            let needs_model = model.is_named();
            let mut config = with_hardware(folder.config(source, model, flags, report)?);
            config.samples.score_model = score_model.or(config.samples.score_model);
            data::run(&config, Showing { needs_model, export, vets: vet }, terminal)?;
        }
        Command::Caption(flags) => flags.run(hardware, terminal)?,
        Command::Score(flags) => flags.run(hardware, terminal)?,
        Command::Plan { run, measure } => {
            let config =
                with_hardware(given::hashing(settings_words(), || run.config(flags, report))?);
            plan::run(&config, measure, terminal)?;
        }
        Command::Download { model, base_lora } => {
            let (model, options) = model.into_parts()?;
            let path = download::run(&model, &options, &base_lora, report)?;
            let event = json!({"event": "downloaded", "path": path.to_string_lossy()});
            terminal.event(&event, &format!("The model is in {}", path.display()));
        }
        Command::Save { out } => save::run(&out, report)?,
        Command::Sample(flags) => flags.run(hardware, report)?,
        Command::Lora(command) => command.run(terminal)?,
        Command::Depth(flags) => flags.run(hardware, terminal)?,
        Command::Singan(command) => command.run(hardware, terminal)?,
        Command::Replay { model, lora, base_lora: base_loras, batch, out, full: _ } => {
            let (model, model_options) = model.into_parts()?;
            let step = Replay { model, model_options, lora, base_loras, batch, out, hardware };
            replay::run(&step, report)?
        }
        Command::Inspect { file } => {
            let found = inspect(&file, report)?;
            terminal.long_result(&found, &inspection::describe(&file, &found));
            if !found.damage.is_empty() {
                return Err(Error::file(
                    &file,
                    "is damaged",
                    "fetch it again, or use another save",
                ));
            }
        }
        Command::Bench {
            family: Some(family), size: Some(size), batch, blocks, quantize, ..
        } => {
            let timing = match family {
                Benchmark::Step(preset) => {
                    bench::step(preset, size, batch, blocks, quantize, &hardware, report)
                }
                Benchmark::Attention if quantize.is_some() => Err(Error::input(
                    "attention has no weights to quantize",
                    "leave --quantize out",
                )),
                Benchmark::Attention if blocks.is_some() => {
                    Err(Error::input("attention has no blocks", "leave --blocks out"))
                }
                Benchmark::Attention => bench::attention(size, batch, &hardware, report),
                Benchmark::SinGan if batch != 1 || blocks.is_some() || quantize.is_some() => {
                    Err(Error::input(
                        "SinGAN trains on one picture, and has no blocks or frozen weights",
                        "leave --batch, --blocks and --quantize out",
                    ))
                }
                Benchmark::SinGan => crate::commands::singan::bench(size, &hardware, report),
            }?;
            terminal.long_result(&timing, &timing::describe(&timing));
        }
        Command::Bench { small, .. } => {
            let show = |rate| terminal.result(&rate, &timing::describe_rate(&rate));
            kernels::run(small, &hardware, &show, report)?
        }
        Command::Serve(flags) => flags.run(hardware, terminal)?,
        Command::Devices => {
            let listings = devices::list(report);
            match arguments.json {
                true => listings.iter().for_each(|listing| terminal.result(listing, "")),
                false => terminal.long_result(&listings, &hardware::cards(&listings)),
            }
        }
        Command::Doctor => {
            let found = doctor::run(&hardware, report)?;
            terminal.long_result(&found, &hardware::report(&found));
            if found.checks.iter().any(|check| check.failure.is_some()) {
                return Err(Error::new(
                    ErrorKind::Device,
                    "some checks failed, and training will keep clear of what did",
                    "update the graphics driver; if that does not help, put this report in a bug report",
                ));
            }
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "lorakiln", &mut script);
            let script = String::from_utf8_lossy(&script);
            terminal.script(&script);
        }
    }
    Ok(())
}

/// The command's words, but for those that a run may be resumed or planned with or without.
fn settings_words() -> impl Iterator<Item = Vec<u8>> {
    let switches = ["train", "plan", "--measure", "--json", "--continue", "--restart", "--score"];
    let with_values = Vec::from_iter("--device --engine --precision --vram --ram --fallback --out --steps --epochs --naming --log --save-every \
        --save-every-epochs --keep-saves --sample-prompt --sample-reference --sample-every --sample-every-epochs --score-model".split(' '));
    let mut is_value = false;
    let counts = move |word: &OsString| {
        let word = word.to_string_lossy();
        let flag = word.split('=').next().unwrap_or_default();
        let follows_flag = std::mem::replace(&mut is_value, with_values.contains(&&*word));
        !(follows_flag || with_values.contains(&flag) || switches.contains(&&*word))
    };
    std::env::args_os().skip(1).filter(counts).map(OsString::into_encoded_bytes)
}
