package evolution

import (
	"cmp"
	"fmt"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/plugins/evolution/internal/stage3"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

const runsOfAPage = 10

type stage3Pages struct{ job *stage3.Job }

func (s stage3Pages) show(w http.ResponseWriter, r *http.Request, problem error) error {
	state := s.job.State() // first, so that a run which is over by it is over in the history too
	history, err := s.job.History(r.Context(), struct{}{})
	problem = cmp.Or(problem, err) // the settings are still useful without the history
	pager := page.Paginate(r, len(history.Runs), runsOfAPage)
	return templates.ShowProblem(w, "stage3.html", map[string]any{
		"State": state, "History": history, "Due": history.Enabled && !history.NextRunAt.After(time.Now()),
		"Runs": history.Runs[pager.Start:pager.End], "Pager": pager,
	}, problem)
}

func (s stage3Pages) submit(w http.ResponseWriter, r *http.Request) error {
	switch r.PostFormValue("do") {
	case "run":
		if err := s.job.Start(r.Context()); err != nil {
			return err
		}
		return page.Done(w, stage3Page, "The run has begun. It goes on if you leave this page.")
	case "test":
		tested, err := s.job.Test(r.Context(), struct{}{})
		if err != nil || !tested.OK {
			return cmp.Or(err, sdk.Errorf(sdk.Unavailable, "The test failed. %s", tested.Message))
		}
		return page.Done(w, stage3Page,
			fmt.Sprintf("%s The model %s answered in %d ms.", tested.Message, tested.Model, tested.LatencyMS))
	}
	return sdk.Invalidf("The form is damaged. Load the page again.")
}
