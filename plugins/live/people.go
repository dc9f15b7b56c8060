package live

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

// The routes, commands and page by which a person says who may write to them.

const peoplePage = chatPage + "/people"

func (h handlers) addPeopleRoutes(p *sdk.Plugin) {
	operation(p, sdk.Operation{
		Pattern: "GET " + PeoplePath, ID: "listChatPeople", Summary: "List the people whom you have allowed or stopped",
	}, func(r *http.Request, _ none) (Contacts, error) { return h.chat.Contacts(r.Context()) })
	operation(p, sdk.Operation{
		Pattern: "PUT " + PeoplePath + "/{person}", ID: "allowChatPerson",
		Summary: "Let a person write to you, and to the agents that you name",
	}, func(r *http.Request, in Allowance) (Contact, error) {
		return h.chat.Allow(r.Context(), r.PathValue("person"), in)
	})
	operation(p, sdk.Operation{
		Pattern: "DELETE " + PeoplePath + "/{person}", ID: "stopChatPerson",
		Summary: "Stop all messages to and from a person",
	}, byPathValue("person", h.chat.Stop))
}

type (
	allowArgs struct {
		Person    string   `arg:"PERSON"`
		Agents    []string `flag:"agent" value:"agent" help:"let them write to this agent of yours too (repeatable)"`
		AllAgents bool     `flag:"all-agents" help:"let them write to all of your agents too, later ones included"`
	}
	personArgs struct {
		Person string `arg:"PERSON"`
	}
)

func (h handlers) addPeopleCommands(p *sdk.Plugin, complete sdk.Completions) {
	addCommand(p, sdk.Command{
		Name: "chat people", Summary: "Show your address, and who may write to you", ReadOnly: true,
	}, sdk.Show(func(ctx context.Context, _ none) (Contacts, error) { return h.chat.Contacts(ctx) }, printContacts))
	addCommand(p, sdk.Command{
		Name: "chat allow", Complete: complete,
		Summary: "Let a person and their agents write to you; this replaces what you allowed them before",
		Example: "  nexusd chat allow bob\n  nexusd chat allow bob --agent claude",
	}, sdk.Show(func(ctx context.Context, in allowArgs) (Contact, error) {
		if in.Agents != nil && len(in.Agents) == 0 {
			return Contact{}, errors.New("an agent's name is empty")
		}
		return h.chat.Allow(ctx, in.Person, Allowance{Agents: in.Agents, AllAgents: in.AllAgents})
	}, printContact))
	addCommand(p, sdk.Command{
		Name: "chat stop", Summary: "Stop all messages to and from a person and their agents",
	}, sdk.Show(func(ctx context.Context, in personArgs) (Contact, error) { return h.chat.Stop(ctx, in.Person) },
		printContact))
}

// mayWriteTo says whom a contact reaches.
func mayWriteTo(contact Contact) string {
	switch {
	case contact.Stopped:
		return "nobody"
	case contact.AllAgents:
		return "you and all of your agents"
	case len(contact.Agents) > 0:
		return "you and to " + strings.Join(contact.Agents, ", ")
	}
	return "you"
}

func contactNotice(contact Contact) string {
	if contact.Stopped {
		return "Messages to and from " + contact.Person + " are stopped."
	}
	return contact.Person + " may write to " + mayWriteTo(contact) + "."
}

func printContact(t *sdk.Terminal, contact Contact) { t.Printf("%s\n", contactNotice(contact)) }

func printContacts(t *sdk.Terminal, all Contacts) {
	t.Printf("Your address is %s.\n", all.Address)
	if len(all.People) == 0 {
		t.Println(`Nobody else may write to you first. "nexusd chat allow PERSON" lets someone.`)
		return
	}
	rows := [][]string{{"PERSON", "MAY WRITE TO"}}
	for _, contact := range all.People {
		rows = append(rows, []string{contact.Person, mayWriteTo(contact)})
	}
	t.Table(rows)
}

type peopleView struct {
	Contacts
	// Person, AllAgents and Agents are the form that allows someone.
	Person    string
	AllAgents bool
	Agents    []agentCheckbox
	// To, Typed and SendKey are the form for a first message.
	To, Typed, SendKey string
}

// peopleView fills the form with what was refused, or else with what the person in the query is allowed.
func (h handlers) peopleView(r *http.Request) (peopleView, error) {
	all, errContacts := h.chat.Contacts(r.Context())
	view := peopleView{
		Contacts: all, Person: r.FormValue("person"), AllAgents: r.PostFormValue("for") == "everyone",
		To: r.PostFormValue("to"), Typed: page.Text(r, "text"), SendKey: rand.Text(),
	}
	checked := r.PostForm["agent"]
	at := slices.IndexFunc(all.People, func(contact Contact) bool { return contact.Person == view.Person })
	if at >= 0 && !r.PostForm.Has("for") {
		checked, view.AllAgents = all.People[at].Agents, all.People[at].AllAgents
	}
	var err error
	view.Agents, err = h.agentCheckboxes(r, checked)
	return view, cmp.Or(errContacts, err)
}

func (h handlers) allowPerson(w http.ResponseWriter, r *http.Request) error {
	allowance := Allowance{AllAgents: r.PostFormValue("for") == "everyone"}
	if !allowance.AllAgents {
		allowance.Agents = r.PostForm["agent"]
	}
	contact, err := h.chat.Allow(r.Context(), r.PostFormValue("person"), allowance)
	return done(w, peoplePage, contactNotice(contact), err)
}

func (h handlers) stopPerson(w http.ResponseWriter, r *http.Request) error {
	contact, err := h.chat.Stop(r.Context(), r.PostFormValue("person"))
	return done(w, peoplePage, contactNotice(contact), err)
}

func (h handlers) writeToAddress(w http.ResponseWriter, r *http.Request) error {
	to := r.PostFormValue("to")
	if !strings.Contains(to, "@") {
		return page.At("to", sdk.Invalidf("An address is self@PERSON for a person, or AGENT@PERSON for their agent."))
	}
	sent, err := h.chat.Send(r.Context(), chat.Owner(), draftOf(r, Draft{To: to}))
	if sdk.Code(err) == sdk.NotFound {
		err = page.At("to", err)
	}
	return done(w, threadPage(sent.Thread), "", err)
}
