//! Other trainers' configs. Each setting is honoured, reported as needless, or refused by name.

mod accelerate;
mod counterparts;
mod family;
mod flags;
mod gui;
mod kohya;
mod kohya_data;
mod musubi;
mod onetrainer;
mod optimizer;
mod prompts;
mod resume;
mod settings;
mod swap;
mod toolkit;

pub use counterparts::flag;
pub use kohya::{read as kohya, recognizes as is_kohya};
pub use kohya_data::read_alone as kohya_datasets;
pub use onetrainer::{read as onetrainer, recognizes as is_onetrainer};
pub use prompts::read_alone as prompt_file;
pub use toolkit::read as toolkit;

pub use self::flags::Flags;
pub use self::gui::is_gui;
pub use self::resume::Resume;
pub use self::swap::Swap;
