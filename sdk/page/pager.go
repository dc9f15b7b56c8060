package page

import (
	"html/template"
	"net/http"
	"strconv"
)

// Pager is the part of a long list that the query's "page" asks for.
type Pager struct {
	// Start and End bound that part, as in list[Start:End].
	Start, End, Total int

	number  int
	request *http.Request
}

// Paginate finds the part of total items. A page past the end is the last.
func Paginate(r *http.Request, total, perPage int) Pager {
	number, _ := strconv.Atoi(r.URL.Query().Get("page")) // anything else is the first
	number = max(min(number, (total+perPage-1)/perPage), 1)
	return Pager{(number - 1) * perPage, min(number*perPage, total), total, number, r}
}

// Links lead to the neighbouring pages, if there are any.
func (p Pager) Links() template.HTML {
	if p.End-p.Start == p.Total {
		return ""
	}
	step := func(exists bool, by int, label string) template.HTML {
		if !exists {
			return ""
		}
		query := p.request.URL.Query()
		query.Set("page", strconv.Itoa(p.number+by))
		return trusted(`<a class="button quiet small" href="?%s">%s</a>`, query.Encode(), label)
	}
	return trusted(`<p class="pager"><span>%s–%s of %s</span>`, count(p.Start+1), count(p.End), count(p.Total)) +
		step(p.Start > 0, -1, "Previous") + step(p.End < p.Total, 1, "Next") + "</p>"
}
