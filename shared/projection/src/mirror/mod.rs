//! What the mirror needs of the engine: which versions are chosen, and their rows without their types.
//! It is public for the other foldstream crates, and is not part of the stable API.

mod choice;
mod image;

pub use self::choice::View;
pub use self::image::{Image, Place, RowSource};
