//! One client's connection: each request in turn goes through the rules, to the store and back.
//!
//! Any error ends the connection, which is also how faults are delivered.

use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::Duration;

use super::Shared;
use super::http::{self, Headers};
use super::link::{Link, Pacer};
use super::reply::Reply;
use super::request::Request;
use super::rule::{Action, Gate};
use super::socket::Socket;
use super::traffic::Flight;

/// Smaller replies go out in one write with their head.
const STREAMED_BODY_BYTES: usize = 16 * 1024;

pub(super) fn serve(shared: &Shared, client: TcpStream) -> io::Result<()> {
    let (mut client, mut server) = (Socket::new(client)?, None);
    loop {
        let mut request = Request::read_head(&mut client.reader)?;
        if request.header("expect").is_some() {
            client.send(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        request.read_small_body(&mut client.reader)?;
        let flight = Flight::begin(&shared.traffic, request);
        let link = *shared.link.lock();
        Turn { shared, link, client: &mut client, flight }.run(&mut server)?;
    }
}

fn hang_up() -> io::Error {
    io::ErrorKind::ConnectionAborted.into()
}

impl Shared {
    fn check_up(&self) -> io::Result<()> {
        if self.down.load(Ordering::SeqCst) { Err(hang_up()) } else { Ok(()) }
    }

    fn decide(&self, request: &Request) -> Action {
        if self.check_up().is_err() {
            return Action::Reset;
        }
        let rules = self.rules.read().clone();
        rules.iter().find_map(|rule| rule.decide(request)).unwrap_or(Action::Pass)
    }
}

/// One request and its reply.
struct Turn<'a> {
    shared: &'a Shared,
    link: Link,
    client: &'a mut Socket,
    flight: Flight<'a>,
}

impl<'a> Turn<'a> {
    fn run(mut self, idle_server: &mut Option<Socket>) -> io::Result<()> {
        let mut request = self.flight.request.clone();
        let action = self.shared.decide(&request);
        if matches!(action, Action::Reply(Reply { status: 503, .. })) {
            // A refused request takes none of the store's capacity.
            self.flight.land();
        }
        sleep(Duration::from_millis(self.link.latency_ms));
        match &action {
            Action::Reset => return self.reset(),
            Action::Reply(reply) => return self.answer(reply.clone()),
            Action::Drip(reply, time) => return self.drip(reply.clone(), *time),
            Action::Delay(delay) => sleep(*delay),
            Action::Hold(gate) => self.wait_at(gate)?,
            Action::Ignore(name) => request = request.without(name).into(),
            Action::DropSlash => request = request.without_slash().into(),
            _ => {}
        }

        let mut server = match idle_server.take().filter(|server| !server.is_closed()) {
            Some(server) => server,
            None => Socket::new(TcpStream::connect(self.shared.upstream)?)?,
        };
        let sent = self.forward(&request, &server);
        if sent.is_err() {
            // The store may have refused the body early; otherwise this tells it that no more will come.
            let _ = server.reader.get_ref().shutdown(Shutdown::Write);
            self.shared.check_up()?;
        }
        let reply = read_reply_head(&mut server)?;
        self.flight.answer(reply.status);
        self.relay(reply, &mut server, &action)?;
        *idle_server = Some(server);
        sent
    }

    fn reset(&self) -> io::Result<()> {
        self.client.reset_on_close();
        Err(hang_up())
    }

    fn wait_at(&self, gate: &Gate) -> io::Result<()> {
        let abandoned = || self.client.is_closed() || self.shared.stopped.load(Ordering::SeqCst);
        if gate.pass(abandoned) { Ok(()) } else { Err(hang_up()) }
    }

    fn downlink(&self) -> Pacer<'a> {
        Pacer::new(self.link.connection_down, &self.shared.downlink, self.link.total_down)
    }

    fn answer(&mut self, reply: Reply) -> io::Result<()> {
        if self.flight.request.body.is_none() {
            let mut body = (&mut self.client.reader).take(self.flight.request.body_bytes() as u64);
            io::copy(&mut body, &mut io::sink())?;
        }
        self.flight.answer(reply.status);
        self.send_whole(reply)
    }

    fn drip(&mut self, mut reply: Reply, time: Duration) -> io::Result<()> {
        const PIECES: u32 = 100;
        self.flight.answer(reply.status);
        self.flight.count_down(reply.body.len());
        reply.headers.set("content-length", reply.body.len());
        self.client.send(&reply.head())?;
        for piece in reply.body.chunks(reply.body.len() / PIECES as usize + 1) {
            sleep(time / PIECES);
            self.client.send(piece)?;
        }
        Ok(())
    }

    fn forward(&mut self, request: &Request, server: &Socket) -> io::Result<()> {
        let mut pacer = Pacer::new(self.link.connection_up, &self.shared.uplink, self.link.total_up);
        let step = pacer.step_bytes();
        let mut admit = |bytes| {
            pacer.pass(bytes);
            self.flight.count_up(bytes);
            self.shared.check_up()
        };
        let mut message = request.headers.head(&format!("{} {} HTTP/1.1", request.method, request.target));
        let Some(body) = &request.body else {
            server.send(&message)?;
            return self.client.relay(server, request.body_bytes(), step, admit);
        };
        admit(body.len())?;
        match request.headers.is_chunked() {
            true => message.extend(http::chunked(body)),
            false => message.extend(body),
        }
        server.send(&message)
    }

    fn relay(&mut self, mut reply: Reply, server: &mut Socket, action: &Action) -> io::Result<()> {
        match action {
            Action::LoseReply => return self.reset(),
            Action::HoldReply(gate) => self.wait_at(gate)?,
            _ => {}
        }
        let has_body = self.flight.request.method != "HEAD" && !matches!(reply.status, 204 | 304);
        let length = reply.headers.content_length().filter(|_| has_body);
        let is_large = length.is_some_and(|length| length > STREAMED_BODY_BYTES);
        if let (Some(length), true) = (length, is_large && !matches!(action, Action::Edit(_))) {
            self.client.send(&reply.head())?;
            return self.send_body(length, action, |turn, range| {
                turn.stream(server, range.len(), length == range.end)
            });
        }
        if has_body {
            reply.body = http::read_body(&mut server.reader, &reply.headers)?;
            reply.headers.remove("transfer-encoding");
            reply.headers.remove("content-length");
        }
        match action {
            Action::Edit(change) => change(&mut reply),
            Action::CutBody(_) | Action::StallBody(..) if !reply.body.is_empty() => {
                reply.headers.set("content-length", reply.body.len());
                self.client.send(&reply.head())?;
                return self.send_body(reply.body.len(), action, |turn, range| {
                    turn.flight.count_down(range.len());
                    turn.client.send(&reply.body[range])
                });
            }
            Action::CutBody(_) => return self.reset(),
            Action::StallBody(_, gate) => self.wait_at(gate)?,
            _ => {}
        }
        self.send_whole(reply)
    }

    /// Has `send` send a body of `length` bytes, in two ranges if `action` interrupts it.
    fn send_body(
        &mut self,
        length: usize,
        action: &Action,
        mut send: impl FnMut(&mut Self, std::ops::Range<usize>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (Action::CutBody(after) | Action::StallBody(after, _)) = action else {
            return send(self, 0..length);
        };
        let after = (*after).min(length - 1);
        send(self, 0..after)?;
        let Action::StallBody(_, gate) = action else { return Err(hang_up()) };
        self.wait_at(gate)?;
        send(self, after..length)
    }

    fn stream(&mut self, server: &mut Socket, mut bytes: usize, ends_reply: bool) -> io::Result<()> {
        let mut pacer = self.downlink();
        server.relay(self.client, bytes, pacer.step_bytes(), |step| {
            pacer.pass(step);
            self.flight.count_down(step);
            bytes -= step;
            if bytes == 0 && ends_reply {
                self.flight.land();
            }
            self.shared.check_up()
        })
    }

    fn send_whole(&mut self, mut reply: Reply) -> io::Result<()> {
        let declared = reply.headers.content_length().unwrap_or(reply.body.len());
        reply.headers.set("content-length", declared);
        let mut message = reply.head();
        let is_head = self.flight.request.method == "HEAD";
        let (mut pacer, body) = (self.downlink(), if is_head { &[] } else { &reply.body[..] });
        for (number, piece) in body.chunks(pacer.step_bytes()).enumerate() {
            if number > 0 {
                self.client.send(&std::mem::take(&mut message))?;
            }
            pacer.pass(piece.len());
            self.flight.count_down(piece.len());
            message.extend(piece);
        }
        self.flight.land();
        self.client.send(&message)?;
        if is_head || declared == reply.body.len() { Ok(()) } else { Err(hang_up()) }
    }
}

/// Skips interim replies: the client has had its `100 Continue` from us.
fn read_reply_head(server: &mut Socket) -> io::Result<Reply> {
    loop {
        let line = http::read_line(&mut server.reader)?;
        let status = line.split(' ').nth(1).and_then(|status| status.parse().ok());
        let status = status.ok_or_else(|| io::Error::other("not an HTTP reply"))?;
        let headers = Headers::read(&mut server.reader)?;
        if status >= 200 {
            return Ok(Reply { status, headers, body: Vec::new() });
        }
    }
}
