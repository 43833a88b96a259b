//! The application's write side: its aggregates, the code that reacts to effects, and the way in for commands.

mod aggregates;
mod process;
pub mod serve;
mod surroundings;

pub(crate) use self::aggregates::Aggregates;
pub use self::process::MAX_PROCESS_DEPTH;
pub(crate) use self::surroundings::SettingSource;
pub use self::surroundings::Surroundings;
