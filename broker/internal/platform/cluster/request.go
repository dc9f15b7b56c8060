package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
)

// gatherTimeout is how long Gather waits for a member.
const gatherTimeout = 2 * time.Second

// Method is a request that one member makes of another, with JSON both ways. Its value is its name, such as
// "approval/decide". Members trust each other, so the one that asks has authorized it, or names the principal.
type Method[In, Out any] string

// Handle serves the method on this broker. Of an error, the one that asks gets what fault.Public leaves.
func (m Method[In, Out]) Handle(c *Cluster, handle func(context.Context, In) (Out, error)) {
	if c == nil {
		return
	}
	c.mux.HandleFunc("POST /"+string(m), func(w http.ResponseWriter, r *http.Request) {
		var out Out
		err := fault.Contain(r.Context(), func() (err error) {
			var in In
			if err = json.NewDecoder(r.Body).Decode(&in); err == nil {
				out, err = handle(r.Context(), in)
			}
			return err
		})
		if err != nil {
			web.Error(w, r, err)
		} else {
			web.LongJSON(w, r, http.StatusOK, out)
		}
	})
}

// Ask makes the request of another member, once. It waits until ctx ends, or that member is removed.
func (m Method[In, Out]) Ask(ctx context.Context, c *Cluster, to ID, in In) (out Out, err error) {
	p, err := c.reach(ctx, to)
	if err != nil {
		return out, err
	}
	var body bytes.Buffer
	encoder := json.NewEncoder(&body)
	encoder.SetEscapeHTML(false) // raw JSON must pass unchanged
	if err := encoder.Encode(in); err != nil {
		return out, err
	}
	response, err := p.post(ctx, "/"+string(m), &body)
	if err == nil {
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return out, fault.FromResponse(response)
		}
		err = json.NewDecoder(response.Body).Decode(&out)
	}
	return out, noAnswer(ctx, err)
}

func noAnswer(ctx context.Context, err error) error {
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	}
	return fmt.Errorf("%w (%w)", ErrNoAnswer, err)
}

// Answer is one member's answer to Gather.
type Answer[Out any] struct {
	From  ID
	Value Out
	Err   error
}

// Gather asks all of Peers at once, and gives each two seconds. One that has let those pass is not asked again
// until it has answered something else.
func (m Method[In, Out]) Gather(ctx context.Context, c *Cluster, in In) []Answer[Out] {
	peers := c.Peers()
	if len(peers) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, gatherTimeout, ErrNoAnswer)
	defer cancel()
	answers := make([]Answer[Out], len(peers))
	var asking sync.WaitGroup
	for i, peer := range peers {
		asking.Go(func() {
			answers[i].From = peer.ID
			p := c.peer(peer.ID)
			if p == nil || p.late.Load() {
				answers[i].Err = fmt.Errorf("%w (%w)", ErrNoAnswer, ErrNotSent)
				return
			}
			answers[i].Value, answers[i].Err = m.Ask(ctx, c, peer.ID, in)
			if answers[i].Err != nil && errors.Is(context.Cause(ctx), ErrNoAnswer) {
				c.markLate(p)
			}
		})
	}
	asking.Wait()
	return answers
}
