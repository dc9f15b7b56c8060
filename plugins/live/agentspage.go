package live

import (
	"context"
	"net/http"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

func (d doors) showAgents(w http.ResponseWriter, r *http.Request, problem error) error {
	version, err := d.awaitNews(r)
	if err != nil {
		return err
	}
	agents, err := d.chat.Agents(r.Context())
	if err != nil {
		return err
	}
	view := map[string]any{"Agents": paginate(r, agents), "Version": version}
	if r.PostFormValue("do") == "create" {
		view["Typed"] = r.PostFormValue("agent")
		// its own advice is a command
		if namesake, err := d.chat.Agent(r.Context(), r.PostFormValue("agent")); err == nil && sdk.Code(problem) == sdk.Conflict {
			problem = sdk.Errorf(sdk.Conflict,
				"There is an agent named %s already. Choose another name, or press its “New key” for a new prompt.",
				namesake.Name)
		}
	}
	return templates.ShowProblem(w, "agents.html", view, problem)
}

// arrival is the live part of the connect panel.
type arrival struct {
	Agent
	Version string
}

// showInvitation answers with the prompt itself: no later page can have the key.
func showInvitation(enrol func(context.Context, string) (chat.Enrolment, error)) page.Handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		made, err := invite(r.Context(), enrol, r.PostFormValue("agent"))
		if err != nil {
			return err
		}
		return templates.Show(w, "connect.html",
			map[string]any{"Prompt": made.Prompt, "Arrival": arrival{Agent: made.Agent}})
	}
}

func (d doors) showArrival(w http.ResponseWriter, r *http.Request, _ error) error {
	version, err := d.awaitNews(r)
	if err != nil {
		return err
	}
	agent, err := d.chat.Agent(r.Context(), r.PathValue("agent"))
	if err != nil {
		return err
	}
	return templates.Show(w, "arrival", arrival{agent, version})
}

func (d doors) revokeAgent(w http.ResponseWriter, r *http.Request) error {
	agent, err := d.chat.Revoke(r.Context(), r.PostFormValue("agent"))
	if err != nil {
		return err
	}
	return page.Done(w, agentsPage, agent.Name+" is revoked.")
}
