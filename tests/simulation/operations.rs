//! What a seed's clients set out to do.

use crate::callers::Callers;
use crate::dialect::Keys;
use crate::history::{Hop, Operation};
use crate::scenario::{chance, pick};
use crate::world::World;

impl World {
    /// Adds an operation, and the others that its clients may go on to: the same with a new token, or
    /// the target of its redirect. Numbers 0 and 1 share a key but not a caller, and so on.
    pub fn plan_operation(&mut self, number: usize) -> usize {
        let (scenario, first) = (self.scenario, self.history.operations.len());
        let redirects = scenario.redirects && chance(&mut self.rng, 70);
        let operation = Operation {
            caller: number as u8 % 2,
            key: number as u8 / 2,
            token: 0,
            hop: if redirects { Hop::First } else { Hop::Only },
            has_body: scenario.needs_body() || redirects || chance(&mut self.rng, 80),
            observed: !redirects && chance(&mut self.rng, 5),
            is_foreign: chance(&mut self.rng, 10),
        };
        let operations = &mut self.history.operations;
        operations.push(operation);
        if redirects {
            let hop = Hop::Second;
            operations.push(Operation { hop, ..operation });
        } else if scenario.random_keys
            && scenario.callers == Callers::Tokens
            && scenario.keys != Keys::Global
        {
            let tokens = 1..=pick(&mut self.rng, &[0, 1, 1, 2]);
            operations.extend(tokens.map(|token| Operation { token, ..operation }));
        }
        first
    }

    /// The same operation with any of its tokens, or either request of its redirect.
    pub fn any_form_of(&mut self, operation: usize) -> usize {
        let forms: Vec<_> = match self.history.operations[operation].hop {
            Hop::Second => vec![operation - 1, operation],
            _ => self
                .history
                .rivals_of(operation)
                .chain([operation])
                .collect(),
        };
        pick(&mut self.rng, &forms)
    }
}
