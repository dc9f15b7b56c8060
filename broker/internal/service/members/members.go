// Package members describes the brokers of a cluster, by asking each of them.
package members

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
)

// beatsTimeout keeps the list useful while the database is away.
const beatsTimeout = 2 * time.Second

var askReport = cluster.Method[struct{}, Report]("members/report")

// Report is what a broker says of itself.
type Report struct {
	Nodes int `json:"nodes"`
	// Certificate is the one that it serves, if any.
	Certificate []byte `json:"certificate"`
	// Lag is for how long it has not reached the database.
	Lag  time.Duration `json:"lag"`
	Time time.Time     `json:"time"`
}

// Info is a member, as the broker that was asked sees it.
type Info struct {
	cluster.Member
	// Self marks the broker that was asked.
	Self bool `json:"self"`
	// LastBeat is missing while the database does not answer.
	LastBeat time.Time `json:"last_beat,omitzero"`
	Answers  bool      `json:"answers"`
	// Nodes counts those that are linked to it. It is missing unless it answers.
	Nodes *int `json:"nodes,omitempty"`

	Report Report `json:"-"`
}

// Roster lists the members. A nil one is a single broker's, and lists none.
type Roster struct {
	cluster  *cluster.Cluster
	database *postgres.Store
	describe func() Report
}

// New has this broker answer the others with what describe returns. Lag and Time are filled in.
func New(c *cluster.Cluster, database *postgres.Store, describe func() Report) *Roster {
	r := &Roster{c, database, describe}
	askReport.Handle(c, func(context.Context, struct{}) (Report, error) { return r.report(), nil })
	return r
}

func (r *Roster) report() Report {
	report := r.describe()
	report.Lag, report.Time = r.database.Lag(), time.Now()
	return report
}

// List returns the members, the oldest first, within about two seconds.
func (r *Roster) List(ctx context.Context) []Info {
	list := []Info{}
	if r == nil {
		return list
	}
	members := r.cluster.Members()
	var beats map[int64]time.Time
	var reading sync.WaitGroup
	reading.Go(func() { beats = r.lastBeats(ctx, members) })
	answers := append(askReport.Gather(ctx, r.cluster, struct{}{}),
		cluster.Answer[Report]{From: r.cluster.Self(), Value: r.report()})
	reading.Wait()
	for _, m := range members {
		info := Info{Member: m, Self: m.ID == r.cluster.Self()}
		info.LastBeat = beats[int64(m.ID)].UTC().Truncate(time.Second)
		at := slices.IndexFunc(answers, func(a cluster.Answer[Report]) bool { return a.From == m.ID && a.Err == nil })
		if at >= 0 {
			info.Answers, info.Report, info.Nodes = true, answers[at].Value, &answers[at].Value.Nodes
		}
		list = append(list, info)
	}
	return list
}

func (r *Roster) lastBeats(ctx context.Context, members []cluster.Member) map[int64]time.Time {
	ctx, cancel := context.WithTimeout(ctx, beatsTimeout)
	defer cancel()
	ids := make([]int64, len(members))
	for i, m := range members {
		ids[i] = int64(m.ID)
	}
	beats, _ := r.database.LastBeats(ctx, ids) // the doctor says why there are none
	return beats
}
