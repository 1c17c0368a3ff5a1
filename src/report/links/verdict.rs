//! Whether a link works, from what was asked of an agent and what it has answered.

use std::{collections::HashMap, net::Ipv4Addr};

use crate::{
    api::node::{AttachedPod, Link, LinkFault, LinkFaultReason, NodeStatus, PodResult},
    model::{Problem, Reason},
    text::excerpt,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// Probes come back from the replica at this address.
    Works(Ipv4Addr),
    /// The agent has yet to answer what it was last asked.
    Pending,
    /// The link's traffic is dropped.
    Broken(Problem),
    /// The link may not be there at all, so its traffic may leak.
    Unguarded(Problem),
}

/// What a node's agent has answered, if it is alive.
pub enum Agent<'a> {
    Absent,
    /// It is ready, and the stored status is not its own.
    Silent,
    Answered(&'a NodeStatus, HashMap<&'a str, &'a PodResult>),
}

pub fn no_agent(node: &str) -> Problem {
    let message = format!(
        "No agent is ready on the node {node}, so links there are not made, checked or moved. Check the nodeSelector \
         and tolerations of the agent's DaemonSet, in the controller's namespace, and the agent's log."
    );
    Problem::new(Reason::NoAgent, message)
}

/// What the agent's fault means. `whose` names the pod at whose end it is.
pub fn of_fault(LinkFault { reason, detail }: &LinkFault, whose: &str, node: &str, port: u16) -> Problem {
    let detail = excerpt(detail, 200);
    let cause = match reason {
        LinkFaultReason::NoReplica | LinkFaultReason::ProbesLost => {
            let message = format!(
                "Full-sized probes do not come back from any replica. Most likely a NetworkPolicy or a firewall drops \
                 UDP port {port} between the pod and the CNF, in one direction or both. Allow it."
            );
            return Problem::new(Reason::ProbesLost, message);
        }
        LinkFaultReason::NoNamespace => {
            "it is in a sandbox, such as gVisor or Kata, that the agent cannot enter. Run it without"
        }
        LinkFaultReason::Unsupported => "the kernel lacks VXLAN or nftables. Load those modules, or use another node",
        LinkFaultReason::Forbidden => "the node refuses the agent. Set the chart value agent.privileged",
        LinkFaultReason::PortInUse => {
            "a program in it has the links' port. Choose another in the chart value agent.port"
        }
        LinkFaultReason::Failed => "a change to its network failed. See the agent's log",
    };
    Problem::new(Reason::CannotAttach, format!("The agent on {node} cannot link {whose} ({detail}): {cause}."))
}

/// `of_replica` says what is wrong with a replica's own end, which is the likelier cause of probes that are lost.
pub fn judge(
    (pod, link): (&AttachedPod, &Link),
    (node, agent): (&str, &Agent),
    port: u16,
    of_replica: impl Fn(Ipv4Addr) -> Option<Problem>,
) -> Verdict {
    let answers = match agent {
        Agent::Absent => return Verdict::Unguarded(no_agent(node)),
        Agent::Silent => return Verdict::Pending,
        Agent::Answered(_, answers) => answers,
    };
    let answer = answers.get(pod.uid.as_str()).filter(|answer| answer.revision == pod.revision);
    let Some(result) = answer.and_then(|answer| answer.links.iter().find(|result| result.cnf == link.cnf)) else {
        return Verdict::Pending;
    };
    match (&result.fault, result.replica) {
        (Some(fault), _) if !result.guarded => Verdict::Unguarded(of_fault(fault, "the pod", node, port)),
        _ if link.replicas.is_empty() => {
            let message =
                "No ready replica of its CNF holds its rule, so its traffic is refused. See the condition Ready.";
            Verdict::Broken(Problem::new(Reason::NoReplica, message))
        }
        (None, Some(replica)) if result.guarded && result.answers => Verdict::Works(replica),
        (None, _) => Verdict::Pending,
        (Some(fault), _) => {
            let far_end = link.replicas.iter().find_map(|&replica| of_replica(replica));
            let far_end = far_end.filter(|_| fault.reason == LinkFaultReason::ProbesLost);
            Verdict::Broken(far_end.unwrap_or_else(|| of_fault(fault, "the pod", node, port)))
        }
    }
}
