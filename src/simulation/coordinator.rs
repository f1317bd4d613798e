//! The coordinators, as one state machine whose commands take a while to commit and whose leader
//! can change. It stands in for `quorum` and `actors::coordinator`.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use super::checks::Milestone;
use super::messages::{Addressee, CallId, Control, Event, Receipt};
use super::world::{COORDINATOR, Millis, PARTIES, SERVERS, SESSION_TIMEOUT, World};
use crate::cluster::logs::{self, LogReport};
use crate::cluster::planner::Situation;
use crate::cluster::{Bucket, ClusterState, Command, IsrProposal, Outcome, Reports};
use crate::model::{BucketId, Epoch, ErrorCode, NodeId, ReplicaReport, ReplicaStatus, Result, SessionId};

const TICK: Millis = 250;
const STALL: Millis = 500;
const RESEND_PAUSE: Millis = 400;
const OFFLINE_RETRY: Millis = 2000;

/// Who waits for a command's outcome.
enum Proposer {
    Nobody,
    Planner,
    Server(NodeId, CallId),
}

pub struct Coordinator {
    pub cluster: ClusterState,
    uncommitted: VecDeque<(Command, Proposer)>,
    office: Option<Office>,
    ticked_at: Millis,
}

/// What the active coordinator knows, and its successor will not.
#[derive(Default)]
struct Office {
    sessions: Vec<Session>,
    reports: Reports,
    stepped_down: Option<Epoch>,
    failed_since: BTreeMap<NodeId, Millis>,
    planning: bool,
    survey: Option<Survey>,
}

struct Session {
    id: SessionId,
    server: NodeId,
    heard_at: Millis,
    expiring: bool,
    report: Option<(Epoch, ReplicaStatus)>,
    /// The bucket epoch of the last order, and when to send it again unless it is obeyed.
    sent: Option<(Epoch, Millis)>,
}

struct Survey {
    id: CallId,
    /// As it was when the servers were asked.
    bucket: Arc<Bucket>,
    reports: BTreeMap<NodeId, LogReport>,
    ends_at: Millis,
}

impl Coordinator {
    pub fn start(world: &mut World) -> Self {
        world.after(0, COORDINATOR, Event::TakeOffice);
        world.after(TICK, COORDINATOR, Event::Tick);
        Self {
            cluster: ClusterState::new("simulated".into()),
            uncommitted: VecDeque::new(),
            office: None,
            ticked_at: 0,
        }
    }

    pub fn bucket(&self) -> Option<(BucketId, &Arc<Bucket>)> {
        self.cluster.buckets.first_key_value().map(|(id, bucket)| (*id, bucket))
    }

    /// Some of the uncommitted commands survive, but nobody hears of their outcome.
    pub fn change_leader(&mut self, vacancy: Millis, world: &mut World) {
        if self.office.take().is_some() {
            self.uncommitted.truncate(world.dice.within(0..self.uncommitted.len() as u64 + 1) as usize);
            self.uncommitted.iter_mut().for_each(|(_, proposer)| *proposer = Proposer::Nobody);
            world.after(vacancy, COORDINATOR, Event::TakeOffice);
            world.observer.reach(Milestone::CoordinatorChanged);
        }
    }

    pub fn execute(&mut self, command: Command, world: &mut World) {
        if self.office.is_some() {
            self.propose(command, Proposer::Nobody, world);
        }
    }

    fn propose(&mut self, command: Command, proposer: Proposer, world: &mut World) {
        self.uncommitted.push_back((command, proposer));
        world.after_work(COORDINATOR, Event::Commit);
    }

    pub fn handle(&mut self, from: NodeId, event: Event, world: &mut World) {
        match event {
            Event::Commit => self.commit(world),
            Event::TakeOffice => self.propose(Command::Activate, Proposer::Nobody, world),
            Event::Tick => self.on_tick(world),
            _ if self.office.is_none() => {}
            Event::Register(call, registration) if self.cluster.check_registration(&registration).is_ok() => {
                self.propose(Command::Register(*registration), Proposer::Server(from, call), world)
            }
            Event::Heartbeat { session, sent_at, report } => self.on_heartbeat(from, session, sent_at, report, world),
            Event::AdjustIsr { call, session, coordinator_epoch, proposal } => {
                let Some((bucket, _)) = self.bucket() else { return };
                let members = [(from, session)].into_iter().chain(proposal.members).collect();
                let (leader_epoch, bucket_epoch) = (proposal.leader_epoch, proposal.bucket_epoch);
                let proposals = vec![IsrProposal { bucket, leader_epoch, bucket_epoch, members }];
                let command = Command::AdjustIsr { leader: from, session, coordinator_epoch, proposals };
                self.propose(command, Proposer::Server(from, call), world);
            }
            Event::ControlledShutdown(session) if self.cluster.check_session(from, session).is_ok() => {
                if !self.cluster.servers[&from].shutting_down {
                    self.execute(Command::BeginShutdown { server: from, session }, world);
                } else if self.bucket().is_none_or(|(_, bucket)| bucket.state.leader != Some(from)) {
                    world.send(COORDINATOR, from, Event::HandedOver(session));
                }
            }
            Event::EndSession(session) => self.execute(Command::EndSessions(vec![(from, session)]), world),
            Event::Obeyed(receipt) => self.on_obeyed(from, receipt, world),
            Event::Described(id, report) => {
                let survey = self.office.as_mut().and_then(|office| office.survey.as_mut());
                if let Some(survey) = survey.filter(|survey| survey.id == id) {
                    survey.reports.insert(from, *report);
                }
            }
            _ => {}
        }
    }

    fn commit(&mut self, world: &mut World) {
        let Some((command, proposer)) = self.uncommitted.pop_front() else { return };
        world.observer.note(|| format!("        committed {command:?}"));
        let before = self.bucket().map(|(_, bucket)| bucket.clone());
        let (activates, adjusts) = (matches!(command, Command::Activate), matches!(command, Command::AdjustIsr { .. }));
        let outcome = self.cluster.apply(command);
        if let (Some(before), Some((_, after))) = (before, self.bucket()) {
            world.observer.on_decision(&before, after, adjusts);
        }
        if activates {
            self.office = Some(Office::default());
        }
        match proposer {
            Proposer::Nobody => {}
            Proposer::Planner => self.office.iter_mut().for_each(|office| office.planning = false),
            Proposer::Server(server, call) => answer(server, call, outcome, world),
        }
        self.track_sessions(world);
        self.send_orders(world);
        self.plan(world);
    }

    fn track_sessions(&mut self, world: &World) {
        let Some(office) = &mut self.office else { return };
        office.sessions.retain(|session| self.cluster.session(session.server) == Some(session.id));
        for (server, id) in SERVERS.filter_map(|server| Some((server, self.cluster.session(server)?))) {
            if office.sessions.iter().all(|session| session.id != id) {
                let heard_at = world.now;
                office.sessions.push(Session { id, server, heard_at, expiring: false, report: None, sent: None });
            }
        }
    }

    fn on_tick(&mut self, world: &mut World) {
        world.after(TICK, COORDINATOR, Event::Tick);
        let stalled = world.now - std::mem::replace(&mut self.ticked_at, world.now) > STALL;
        let Some(office) = &mut self.office else { return };
        let (mut lapsed, has_failures) = (Vec::new(), !office.failed_since.is_empty());
        for session in &mut office.sessions {
            if stalled {
                session.heard_at = world.now;
            }
            if world.now - session.heard_at > SESSION_TIMEOUT && !std::mem::replace(&mut session.expiring, true) {
                lapsed.push((session.server, session.id));
            }
        }
        if !lapsed.is_empty() {
            self.execute(Command::EndSessions(lapsed), world);
        }
        self.send_orders(world);
        self.elect_by_logs(world);
        if has_failures {
            self.plan(world);
        }
    }

    fn on_heartbeat(
        &mut self,
        server: NodeId,
        id: SessionId,
        sent_at: Millis,
        report: Option<(Epoch, ReplicaStatus)>,
        world: &mut World,
    ) {
        let Some(office) = &mut self.office else { return };
        let Some(session) = office.sessions.iter_mut().find(|session| session.id == id && !session.expiring) else {
            return world.send(COORDINATOR, server, Event::SessionUnknown(id));
        };
        session.heard_at = world.now;
        let mut live = [None; PARTIES];
        for (id, entry) in &self.cluster.servers {
            live[*id as usize] = if entry.shutting_down { None } else { entry.session };
        }
        world.send(COORDINATOR, server, Event::Renewed { session: id, sent_at, live });
        if std::mem::replace(&mut session.report, report) != report
            && let (Some((leader_epoch, status)), Some(bucket)) = (report, self.cluster.buckets.keys().next())
        {
            let report = ReplicaReport { leader_epoch, status, ..Default::default() };
            office.reports.0.insert(id, Arc::new(HashMap::from([(*bucket, report)])));
            self.plan(world);
        }
    }

    fn send_orders(&mut self, world: &mut World) {
        let (Some(office), Some((_, bucket))) = (&mut self.office, self.cluster.buckets.first_key_value()) else {
            return;
        };
        let state = &bucket.state;
        for session in &mut office.sessions {
            if !bucket.has_orders()
                || session.sent.is_some_and(|(sent, due)| sent == state.bucket_epoch && world.now < due)
            {
                continue;
            }
            session.sent = Some((state.bucket_epoch, world.now + RESEND_PAUSE));
            let control = match state.replicas.contains(&session.server) {
                true => Control::Order(Box::new(state.clone())),
                false => Control::Stop { leader_epoch: state.leader_epoch, bucket_epoch: state.bucket_epoch },
            };
            let addressee = Addressee { coordinator_epoch: self.cluster.coordinator_epoch, session: session.id };
            world.send(COORDINATOR, session.server, Event::Control(addressee, control));
        }
    }

    fn on_obeyed(&mut self, server: NodeId, Receipt { addressee, bucket_epoch }: Receipt, world: &mut World) {
        let (Some(office), Some(bucket)) = (&mut self.office, self.cluster.buckets.values().next()) else { return };
        let current = (self.cluster.coordinator_epoch, bucket.state.bucket_epoch);
        let Some(session) = office.sessions.iter_mut().find(|session| session.id == addressee.session) else { return };
        if (addressee.coordinator_epoch, bucket_epoch) == current {
            session.sent = Some((bucket_epoch, Millis::MAX));
            if bucket.state.step_down && bucket.state.leader == Some(server) {
                office.stepped_down = Some(bucket_epoch);
                self.plan(world);
            }
        }
    }

    fn plan(&mut self, world: &mut World) {
        let Some(office) = self.office.as_mut().filter(|office| !office.planning) else { return };
        let (Some(bucket), now) = (self.cluster.buckets.values().next(), world.now) else { return };
        let since = |server: &NodeId| (*server, office.failed_since.get(server).copied().unwrap_or(now));
        office.failed_since = bucket.failures.keys().map(since).collect();
        let situation = Situation {
            cluster: &self.cluster,
            reports: &office.reports,
            stepped_down: &|_| office.stepped_down == Some(bucket.state.bucket_epoch),
            may_retry: &|_, server| now - office.failed_since[&server] >= OFFLINE_RETRY,
            leaders_return: world.settings.leaders_return,
            moves_at_once: 1,
        };
        let plan = situation.plan();
        if !plan.is_empty() {
            office.planning = true;
            self.propose(Command::Buckets(plan), Proposer::Planner, world);
        }
    }

    fn elect_by_logs(&mut self, world: &mut World) {
        let (Some(office), Some((id, bucket))) = (&mut self.office, self.cluster.buckets.first_key_value()) else {
            return;
        };
        if let Some(Survey { bucket, reports, .. }) = office.survey.take_if(|survey| world.now >= survey.ends_at) {
            if let Some(choice) = logs::safe_choice(&bucket, &reports) {
                self.execute(Command::Buckets(vec![(*id, bucket.state.bucket_epoch, choice)]), world);
            }
        } else if office.survey.is_none() && bucket.awaits_logs() {
            let (id, ends_at) = (world.new_call(), world.now + world.dice.within(1..1000));
            office.survey = Some(Survey { id, bucket: bucket.clone(), reports: BTreeMap::new(), ends_at });
            for session in &office.sessions {
                let addressee = Addressee { coordinator_epoch: self.cluster.coordinator_epoch, session: session.id };
                world.send(COORDINATOR, session.server, Event::Control(addressee, Control::Describe(id)));
            }
        }
    }
}

fn answer(server: NodeId, call: CallId, outcome: Result<Outcome>, world: &mut World) {
    let reply = match outcome {
        Ok(Outcome::Session(session)) => Event::Registered(call, session),
        Ok(Outcome::Each(results)) => {
            let ineligible = results[0].as_ref().is_err_and(|error| error.code == ErrorCode::IneligibleReplica);
            Event::IsrAnswered { call, ineligible }
        }
        // The server tries again, as it does after silence.
        _ => return,
    };
    world.send(COORDINATOR, server, reply);
}
