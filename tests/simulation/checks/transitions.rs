//! The protocol's table has a row for every transition that a phase makes. One that it lacks fails
//! closed, which the other checkers could take for an ordinary refusal.

use crate::coverage::Coverage;
use crate::history::History;

pub fn check(history: &History, _: &mut Coverage) -> Result<(), String> {
    match history.illegal_transitions {
        0 => Ok(()),
        count => Err(format!("{count} transitions were illegal")),
    }
}
