//! Whether a pod may run on a node. kube-scheduler says so only of the pod that it is asking about.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::model::objects::Node;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Constraints {
    node_selector: BTreeMap<String, String>,
    affinity: Affinity,
    tolerations: Vec<Toleration>,
    topology_spread_constraints: Vec<Spread>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: Rules<NodeSelector>,
    pod_affinity: Rules<Vec<IgnoredAny>>,
    pod_anti_affinity: Rules<Vec<IgnoredAny>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
struct Rules<T> {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    rule: Option<T>,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    preferences: Option<Vec<Preference>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Preference {
    /// It is empty in one that is about other pods.
    preference: Term,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Vec<Term>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Taint {
    key: String,
    value: String,
    effect: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spread {
    when_unsatisfiable: String,
}

impl<T> Rules<T> {
    fn has_preferences(&self) -> bool {
        self.preferences.as_ref().is_some_and(|preferences| !preferences.is_empty())
    }
}

impl Requirement {
    fn holds(&self, value: Option<&str>) -> bool {
        let is_listed = value.is_some_and(|value| self.values.iter().any(|listed| listed == value));
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => order().is_some_and(|order| order.is_gt()),
            "Lt" => order().is_some_and(|order| order.is_lt()),
            _ => false,
        }
    }
}

impl Term {
    fn matches(&self, name: &str, node: &Node) -> bool {
        !(self.match_expressions.is_empty() && self.match_fields.is_empty())
            && self
                .match_expressions
                .iter()
                .all(|rule| rule.holds(node.labels.get(&rule.key).map(String::as_str)))
            && self.match_fields.iter().all(|rule| rule.holds(Some(name)))
    }
}

impl Constraints {
    fn tolerate(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|it| {
            (it.effect.is_empty() || it.effect == taint.effect)
                && (it.key.is_empty() || it.key == taint.key)
                && (it.operator == "Exists" || it.value == taint.value)
        })
    }

    pub fn allow(&self, name: &str, node: &Node) -> bool {
        let required = self.affinity.node_affinity.rule.as_ref();
        !node.is_cordoned
            && self.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && required.is_none_or(|selector| {
                selector.node_selector_terms.iter().any(|term| term.matches(name, node))
            })
            && node.taints.iter().all(|taint| taint.effect == "PreferNoSchedule" || self.tolerate(taint))
    }

    /// Whether the node is one that it prefers, if there are such, and has no taint that it would rather avoid.
    pub fn like(&self, name: &str, node: &Node) -> bool {
        let affinity = &self.affinity.node_affinity;
        (!affinity.has_preferences()
            || affinity.preferences.iter().flatten().any(|it| it.preference.matches(name, node)))
            && node.taints.iter().all(|taint| self.tolerate(taint))
    }

    /// It can run only beside certain pods.
    pub fn require_company(&self) -> bool {
        self.affinity.pod_affinity.rule.as_ref().is_some_and(|rules| !rules.is_empty())
    }

    /// It may not share a node with certain pods, which in a gang are usually the others.
    pub fn require_distance(&self) -> bool {
        self.affinity.pod_anti_affinity.rule.as_ref().is_some_and(|rules| !rules.is_empty())
    }

    pub fn prefer_distance(&self) -> bool {
        self.affinity.pod_anti_affinity.has_preferences() || !self.topology_spread_constraints.is_empty()
    }

    pub fn have_preferences(&self) -> bool {
        self.prefer_distance()
            || self.affinity.node_affinity.has_preferences()
            || self.affinity.pod_affinity.has_preferences()
    }

    /// Where it may run depends on other pods, which isn't worked out here.
    pub fn involve_other_pods(&self) -> bool {
        [&self.affinity.pod_affinity, &self.affinity.pod_anti_affinity]
            .iter()
            .any(|it| it.rule.as_ref().is_some_and(|rules| !rules.is_empty()))
            || self
                .topology_spread_constraints
                .iter()
                .any(|spread| spread.when_unsatisfiable == "DoNotSchedule")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn selectors_affinity_and_taints_all_count() {
        let taints = Vec::deserialize(
            json!([{"key": "gpu", "value": "yes", "effect": "NoSchedule"}, {"key": "soft", "effect": "PreferNoSchedule"}]),
        );
        let node = Node {
            labels: [("cards".to_owned(), "8".to_owned())].into(),
            taints: taints.unwrap(),
            ..Node::default()
        };
        let allows = |mut spec: Value| {
            spec.as_object_mut()
                .unwrap()
                .entry("tolerations")
                .or_insert(json!([{"key": "gpu", "operator": "Exists"}]));
            Constraints::deserialize(spec).unwrap().allow("n1", &node)
        };
        let affinity = |terms| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}});
        let cards = |operator, value| json!({"matchExpressions": [{"key": "cards", "operator": operator, "values": [value]}]});
        assert!(
            allows(json!({"nodeSelector": {"cards": "8"}}))
                && !allows(json!({"nodeSelector": {"cards": "4"}}))
        );
        assert!(
            !allows(json!({"tolerations": [{"key": "gpu", "value": "no"}]}))
                && allows(json!({"tolerations": [{"operator": "Exists"}]}))
        );
        assert!(allows(affinity(json!([cards("Lt", "2"), cards("Gt", "4")]))));
        assert!(!allows(affinity(
            json!([cards("NotIn", "8"), {}, {"matchFields": [{"operator": "In", "values": ["n2"]}]}])
        )));
    }
}
