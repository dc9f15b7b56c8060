package vector

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/vector/internal/build"
	"github.com/nexusd/nexusd/plugins/vector/internal/section"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const (
	defaultHits = 10
	maxHits     = 1000
	// How long a source gets to confirm that nothing has changed, before it counts as building.
	statusTimeout = 2 * time.Second
	searchTimeout = 250 * time.Millisecond

	codeDisabled = "EMBEDDING_DISABLED"
)

func (e *engine) offStatus() vectors.Status {
	return vectors.Status{State: vectors.NotConfigured, Reason: e.off}
}

func (e *engine) progress(ctx context.Context, source string) build.Progress {
	if e.off != "" {
		return build.Progress{Status: e.offStatus()}
	}
	return e.builders[source].Check(ctx)(statusTimeout)
}

func (e *engine) search(ctx context.Context, query vectors.Query) (vectors.Answer, error) {
	answer := vectors.Answer{Status: e.offStatus(), Hits: []vectors.Hit{}}
	if err := checkSource(query.Source); err != nil || e.off != "" {
		return answer, err
	}
	if query.Limit < 0 {
		return answer, sdk.Invalidf("The limit may not be negative.")
	}
	query.Limit = min(cmp.Or(query.Limit, defaultHits), maxHits)
	builder := e.builders[query.Source]
	progress := builder.Check(ctx) // the source is asked while the endpoint is
	if text := section.Head(strings.TrimSpace(query.Text), section.MaxBody); text != "" && !builder.Index.Empty() {
		vector, err := e.client.Query(ctx, text)
		if err != nil {
			answer.Status = unavailable(progress(0).Status, err)
			return answer, nil
		}
		answer.Hits = builder.Index.Nearest(vector, query)
	}
	answer.Status = progress(searchTimeout).Status
	return answer, nil
}

func unavailable(status vectors.Status, cause error) vectors.Status {
	status.State, status.Reason = vectors.Unavailable, sdk.Message(cause)
	return status
}

func (e *engine) status(ctx context.Context, request vectors.StatusRequest) (vectors.Status, error) {
	if err := checkSource(request.Source); err != nil {
		return vectors.Status{}, err
	}
	if request.Probe && e.off == "" {
		if _, err := e.client.Probe(ctx); err != nil {
			return unavailable(e.progress(ctx, request.Source).Status, err), nil
		}
	}
	return e.progress(ctx, request.Source).Status, nil
}

func (e *engine) rebuild(ctx context.Context, request vectors.RebuildRequest) (vectors.Status, error) {
	if err := e.requestRebuild(ctx, request); err != nil {
		return vectors.Status{}, err
	}
	return e.progress(ctx, request.Source).Status, nil
}

func (e *engine) requestRebuild(ctx context.Context, request vectors.RebuildRequest) error {
	if err := checkSource(request.Source); err != nil {
		return err
	}
	if e.off != "" {
		return sdk.Errorf(codeDisabled, "%s", e.off)
	}
	if err := e.builders[request.Source].RequestRebuild(ctx, request.Prefix); err != nil {
		return err
	}
	return sdk.Audit(ctx, "rebuild", request.Source)
}
