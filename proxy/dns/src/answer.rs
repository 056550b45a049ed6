//! Decides the reply to one query from the zone alone.

use hickory_proto::op::{Edns, Message, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::SOA;
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};

use crate::zone::{Lookup, Zone};

/// Seconds for which an answer, or the lack of one, may be cached.
const TTL: u32 = 5;
/// Aliases followed for one query; more than this is a loop.
const MOST_ALIASES: usize = 8;
/// The largest datagram that no usual path fragments.
pub(crate) const LARGEST_DATAGRAM: u16 = 1232;

pub(crate) enum Decision {
    Reply(Message),
    /// The question, or the end of a chain of aliases, is not the cluster's: a resolver's answer completes the reply.
    Ask(Query, Message),
}

pub(crate) fn decide(zone: &Zone, request: &Message) -> Decision {
    let mut reply = blank_reply(request);
    let refuse = |mut reply: Message, code| {
        reply.metadata.response_code = code;
        Decision::Reply(reply)
    };
    let question = match &request.queries[..] {
        _ if request.metadata.op_code != OpCode::Query => return refuse(reply, ResponseCode::NotImp),
        [question] if question.query_class == DNSClass::IN => question,
        [_] => return refuse(reply, ResponseCode::Refused),
        _ => return refuse(reply, ResponseCode::FormErr),
    };
    let mut name = question.name.clone();
    for _ in 0..MOST_ALIASES {
        let data = match zone.look_up(&name) {
            Lookup::Foreign => return Decision::Ask(Query::query(name, question.query_type), reply),
            _ if !zone.complete => break,
            Lookup::Found(data) => data,
            Lookup::Absent => {
                reply.metadata.response_code = ResponseCode::NXDomain;
                Vec::new()
            }
        };
        reply.metadata.authoritative = true;
        match &data[..] {
            [alias @ RData::CNAME(target)] if question.query_type != RecordType::CNAME => {
                reply.add_answer(Record::from_rdata(name, TTL, alias.clone()));
                name = target.0.clone();
            }
            _ => return Decision::Reply(conclude(zone, reply, &name, question.query_type, data)),
        }
    }
    refuse(reply, ResponseCode::ServFail)
}

fn blank_reply(request: &Message) -> Message {
    let mut reply = Message::response(request.metadata.id, request.metadata.op_code);
    reply.metadata = Metadata::response_from_request(&request.metadata);
    reply.metadata.recursion_available = true;
    reply.queries.extend(request.queries.first().cloned());
    if request.edns.is_some() {
        let mut edns = Edns::new();
        edns.set_max_payload(LARGEST_DATAGRAM);
        reply.set_edns(edns);
    }
    reply
}

fn conclude(zone: &Zone, mut reply: Message, name: &Name, wanted: RecordType, mut data: Vec<RData>) -> Message {
    let authority = RData::SOA(SOA::new(zone.domain.clone(), zone.domain.clone(), 1, 7200, 1800, 86400, TTL));
    if *name == zone.domain {
        data.push(authority.clone());
    }
    data.retain(|datum| datum.record_type() == wanted || wanted == RecordType::ANY);
    if data.is_empty() {
        reply.add_authority(Record::from_rdata(zone.domain.clone(), TTL, authority));
    }
    for datum in data {
        if let RData::SRV(service) = &datum
            && let Lookup::Found(addresses) = zone.look_up(&service.target)
        {
            reply.add_additionals(addresses.into_iter().map(|a| Record::from_rdata(service.target.clone(), TTL, a)));
        }
        reply.add_answer(Record::from_rdata(name.clone(), TTL, datum));
    }
    reply
}

/// The reply in at most `limit` bytes. Additional records go first; after that the client is told to use TCP.
pub(crate) fn encode(mut reply: Message, limit: usize) -> Option<Vec<u8>> {
    let fitting = |reply: &Message| reply.to_vec().ok().filter(|bytes| bytes.len() <= limit);
    if let Some(bytes) = fitting(&reply) {
        return Some(bytes);
    }
    reply.additionals.clear();
    // A client that cannot use TCP is still better off with some of the answers.
    loop {
        if let Some(bytes) = fitting(&reply) {
            return Some(bytes);
        }
        if reply.answers.is_empty() {
            return fitting(&reply.truncate());
        }
        reply.metadata.truncation = true;
        reply.answers.truncate(reply.answers.len() / 2);
    }
}
