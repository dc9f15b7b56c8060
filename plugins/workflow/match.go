package workflow

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/nexusd/nexusd/sdk"
)

const (
	maxCandidates    = 20
	maxQuestionBytes = 16 << 10

	useTemplate      = "use_template"
	considerTemplate = "consider_template"
	plainTask        = "plain_task"
)

type candidate struct {
	ID      string `json:"id"`
	Version string `json:"version"`
	Title   string `json:"title"`
	Score   int    `json:"score"`
	Reason  string `json:"reason"`
	related bool
	signals []signal
}

type matching struct {
	Candidates  []candidate    `json:"candidates"`
	Count       int            `json:"count"`
	Omitted     int            `json:"candidates_omitted,omitempty"`
	Recommended string         `json:"recommended"`
	Reason      string         `json:"recommendation_reason"`
	BestScore   int            `json:"best_candidate_score"`
	Thresholds  map[string]int `json:"score_thresholds"`
	UsedVectors bool           `json:"vector_search_enabled"`
	vectorState
}

// match ranks the active templates for a goal. All three texts may be empty.
func (r *registry) match(ctx context.Context, goal, taskType, device string) (matching, error) {
	if len(goal)+len(taskType)+len(device) > maxQuestionBytes {
		return matching{}, sdk.Errorf(sdk.TooLarge,
			"goal, type and device may be %d KiB together. State the goal in a few sentences.", maxQuestionBytes>>10)
	}
	c, err := r.catalog(ctx)
	if err != nil {
		return matching{}, err
	}
	goal = clean(goal)
	near := r.nearest(ctx, goal)
	all := rank(c.active(), newQuestion(goal, clean(taskType), clean(device)), near)
	shown := all[:min(len(all), maxCandidates)]
	m := matching{
		Candidates: shown, Count: len(shown), Omitted: len(all) - len(shown),
		Thresholds: map[string]int{
			useTemplate: useFrom, considerTemplate: considerFrom, "plain_task_below": considerFrom,
		},
		UsedVectors: searchable(near.status), vectorState: stateOf(near.status),
		Recommended: plainTask, Reason: "No active template matches. Do this as a plain task.",
	}
	if len(shown) > 0 {
		m.BestScore = shown[0].Score
		m.Recommended, m.Reason = recommend(shown[0])
	}
	return m, nil
}

// rank returns templates that have only hints in their favour if no other matches.
func rank(families []*knownFamily, q question, near neighbours) []candidate {
	strong, weak := []candidate{}, []candidate{}
	for _, f := range families {
		v := f.matcher.judge(q, near.cosine(f))
		if v.score == 0 {
			continue
		}
		c := candidate{f.Active.ID, f.Active.Version, f.Active.Title, v.score, v.reason(), v.related, v.signals}
		if v.strong {
			strong = append(strong, c)
		} else {
			weak = append(weak, c)
		}
	}
	if len(strong) == 0 {
		strong = weak
	}
	slices.SortFunc(strong, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(b.Score, a.Score), cmp.Compare(a.ID, b.ID))
	})
	return strong
}

func recommend(best candidate) (recommended, reason string) {
	switch {
	case best.Score >= useFrom:
		return useTemplate, fmt.Sprintf("%s fits well. Get it and follow it.", best.ID)
	case best.Score < considerFrom:
		return plainTask, fmt.Sprintf("The nearest template, %s, matches only slightly. Do this as a plain task.",
			best.ID)
	case best.related:
		return considerTemplate, fmt.Sprintf("%s may fit. Get it, and use it if its steps suit the goal.", best.ID)
	}
	return considerTemplate, fmt.Sprintf(
		"%s matches, but little in the goal itself points to it. Get it and check before you use it.", best.ID)
}
