//! A stored response, made to suit the request that it answers. A large one waits for its turn.

use crate::exchange::interface::Counter;
use crate::exchange::room::Body;
use crate::exchange::step::{Client, Step};
use crate::exchange::transition::Transition;
use crate::exchange::verdict::Stored;
use crate::model::coding::Coding;
use crate::model::{Headers, Millis, Response};

const MAX_WAIT: Millis = 30_000;

pub struct Replay {
    pub deadline: Millis,
    pub body: Body,
    response: Response,
    lacks_route_headers: bool,
    /// Decoded only as it goes out, so that waiters share the stored body.
    unwanted: Option<Coding>,
}

impl Replay {
    pub fn new(step: &Step, stored: Stored) -> Self {
        let response = stored.response;
        let is_held = step.client() == Client::Held;
        let unwanted = Coding::unwanted(&response, &step.party.headers).filter(|_| is_held);
        let mut body = Body::of(&response);
        if unwanted.is_some() {
            body.weight = step.policy().max_response_size;
        }
        Self {
            deadline: step.now + MAX_WAIT,
            body,
            response,
            lacks_route_headers: stored.lacks_route_headers,
            unwanted,
        }
    }

    pub fn on_turn(&mut self, step: &mut Step) -> Transition {
        let (mut response, policy) = (std::mem::take(&mut self.response), step.policy());
        if let Some(coding) = self.unwanted {
            coding.decode(&mut response, policy.max_response_size);
        }
        let (edits, mark) = (&policy.replay_headers, policy.replay_header.iter());
        let replaced = mark.clone().chain(&edits.drop).chain(&edits.echo);
        let is_among = |name: &[u8], it: &String| it.as_bytes() == name;
        let kept = (response.headers.iter())
            .filter(|line| !replaced.clone().any(|it| is_among(line.0, it)));
        let echoed = edits.echo.iter().flat_map(|name| {
            let lines = step.party.headers.iter();
            lines.filter(move |line| is_among(line.0, name))
        });
        let marks = mark.map(|name| (name.as_bytes(), &b"true"[..]));
        response.headers = Headers::from_lines(kept.chain(echoed).chain(marks));
        step.conclude(Counter::Replayed);
        // Envoy would turn its own reply to a gRPC request into an error.
        match self.lacks_route_headers && !step.party.headers.is_grpc() {
            true => step.reply_locally(response),
            false => step.reply(response),
        }
        Transition::Finish
    }
}
