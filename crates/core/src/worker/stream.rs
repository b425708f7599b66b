//! How far each open stream has got. A command is made some time before the host carries it out,
//! so this decides whether the command still applies.

use super::response::ResponseTracker;
use crate::exchange::Command;

pub enum Stream {
    /// It is paused until the filter decides.
    Held,
    /// The filter has refused it, and the host has yet to send that reply.
    Refused,
    /// The filter or the proxy has answered it, so it will never go on.
    Answered,
    /// It has gone on to the service.
    GoneOn(ResponseTracker),
}

impl Stream {
    /// Moves the stream on as the command will. False if the stream is past it.
    pub fn accept(&mut self, command: &Command, is_guarded: impl FnOnce() -> bool) -> bool {
        match (command, &mut *self) {
            (Command::Reply(..) | Command::LocalReply(..), Self::Held | Self::Refused)
            | (Command::Abort(..), Self::GoneOn(_)) => *self = Self::Answered,
            (Command::Resume(..), Self::Held) => {
                *self = Self::GoneOn(ResponseTracker::new(is_guarded()))
            }
            (Command::ResumeResponse(_), Self::GoneOn(tracker)) => tracker.resume(),
            _ => return false,
        }
        true
    }
}
