//! Other trainers' configs. Each setting is honoured, reported as needless, or refused by name.

mod flags;
mod gui;
mod kohya;
mod kohya_data;
mod optimizer;
mod prompts;
mod settings;
mod toolkit;

pub use flags::Flags;
pub use gui::is_gui;
pub use kohya::read as kohya;
pub use kohya_data::read_alone as kohya_datasets;
pub use prompts::read_alone as prompt_file;
pub use toolkit::read as toolkit;
