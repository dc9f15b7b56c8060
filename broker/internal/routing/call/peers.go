package call

import (
	"context"
	"crypto/sha256"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/routing/resourceuri"
)

// What a broker remembers of a credential's earlier calls stays there, and the broker that needs it asks.
const (
	findLinks cluster.Method[linkQuery, []string] = "call/find-links"
	takeDue   cluster.Method[dueQuery, int]       = "call/take-due-answer"
)

type linkQuery struct{ Credential, Original string }

type dueQuery struct {
	Credential string
	Key        [sha256.Size]byte
}

func (p *Pipeline) servePeers() {
	findLinks.Handle(p.Cluster, func(_ context.Context, q linkQuery) ([]string, error) {
		return p.unchangedLinks.find(q.Credential, q.Original), nil
	})
	takeDue.Handle(p.Cluster, func(_ context.Context, q dueQuery) (int, error) {
		return p.dueAnswers.take(q.Credential, q.Key), nil
	})
}

// findLink returns a URI for each server that gave the caller a link which kept its own, through any broker.
func (p *Pipeline) findLink(c *state, original string) []string {
	uris := p.unchangedLinks.find(c.caller.ID, original)
	if !meansSomethingToClients(original) {
		return uris
	}
	for _, answer := range findLinks.Gather(c.ctx, p.Cluster, linkQuery{c.caller.ID, original}) {
		for _, text := range answer.Value {
			uri, _ := resourceuri.Parse(text)
			if !slices.ContainsFunc(uris, func(other string) bool {
				known, _ := resourceuri.Parse(other)
				return known.Node == uri.Node && known.Server == uri.Server
			}) {
				uris = append(uris, text)
			}
		}
	}
	return uris
}

// takeDueAnswer returns the round of the open question that the call answers, or zero if there is none.
func (p *Pipeline) takeDueAnswer(c *state) int {
	q := dueQuery{c.caller.ID, answerKey(c, c.Questions.State)}
	round := p.dueAnswers.take(q.Credential, q.Key)
	if round == 0 {
		for _, answer := range takeDue.Gather(c.ctx, p.Cluster, q) {
			round = max(round, answer.Value)
		}
	}
	return round
}
