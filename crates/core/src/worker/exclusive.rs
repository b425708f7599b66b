//! Guards state against nested callbacks. When one callback calls into Envoy, Envoy can make
//! another before the first has returned.

use std::cell::RefCell;
use std::collections::VecDeque;

type Deferred<T> = Box<dyn FnOnce(&mut T)>;

/// One callback at a time has the state. One that comes meanwhile runs when that one is done.
pub struct Exclusive<T> {
    state: RefCell<T>,
    deferred: RefCell<VecDeque<Deferred<T>>>,
}

impl<T> Exclusive<T> {
    pub fn new(state: T) -> Self {
        Self {
            state: state.into(),
            deferred: RefCell::default(),
        }
    }

    /// Runs `work` now if the state is free, and otherwise as soon as it is.
    pub fn run(&self, work: impl FnOnce(&mut T) + 'static) {
        if self.state.try_borrow_mut().is_ok() {
            self.ask(work);
        } else {
            self.deferred.borrow_mut().push_back(Box::new(work));
        }
    }

    /// For a callback that needs an answer now. `None` if the state is in use: the caller must then
    /// fail closed.
    pub fn ask<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let mut state = self.state.try_borrow_mut().ok()?;
        let answer = work(&mut state);
        let next = || self.deferred.borrow_mut().pop_front();
        while let Some(work) = next() {
            work(&mut state);
        }
        Some(answer)
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn callbacks_that_nest_run_afterwards_in_order() {
        let log = Rc::new(Exclusive::new(Vec::new()));
        let again = Rc::clone(&log);
        log.ask(|lines| {
            log.run(move |lines| {
                again.run(|lines| lines.push(4));
                lines.push(2);
            });
            log.run(|lines| lines.push(3));
            assert_eq!(log.ask(|lines| lines.len()), None);
            lines.push(1);
        });
        assert_eq!(log.ask(|lines| lines.clone()), Some(vec![1, 2, 3, 4]));
    }
}
